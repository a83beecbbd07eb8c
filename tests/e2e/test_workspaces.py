"""Each job runs its own code, and setup runs again exactly when it must: with real pip and uv."""

import itertools
import json
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.e2e.drills import await_text, lines_of

pytestmark = pytest.mark.slow

UV_PROJECT = """
[project]
name = "pkg"
version = "1"
scripts = {show = "pkg:show"}
[build-system]
requires = ["uv_build"]
build-backend = "uv_build"
"""
SETUP_PY = "from setuptools import *\nsetup(name='pkg', {})"
ONE = {"nodes": 1, "nproc_per_node": 1}


@pytest.fixture
def offline(tmp_path):
    """Variables under which pip and uv build and install with no index."""
    (tools := tmp_path / "build-tools").mkdir()
    site = Path(sysconfig.get_path("purelib"))
    for pattern in ("setuptools*", "_distutils_hack", "pip", "pip-*"):
        for path in site.glob(pattern):
            (tools / path.name).symlink_to(path)
    pip = f"PYTHONPATH={tools} python3 -m pip install -q --no-index --no-build-isolation"
    env = {"UV_OFFLINE": "1", "UV_NO_CONFIG": "1", "UV_PYTHON": sys._base_executable}
    return pip, env


def write(drill, files):
    for name, text in files.items():
        (drill.workdir / name).parent.mkdir(parents=True, exist_ok=True)
        (drill.workdir / name).write_text(text)


def package(value):
    return f"VALUE = {value!r}\ndef show():\n    print(VALUE)\n"


def run(drill, **keys):
    """What rank 0 printed, and whether setup ran."""
    handle = drill.cluster.launch(drill.job(**{**ONE, **keys}))
    assert handle.wait().succeeded, handle.text()
    return lines_of(handle.text(), 0), "Running setup" in handle.text()


def test_twenty_jobs_each_after_an_edit_print_their_own_codes_value(drill, offline):
    write(drill, {"pyproject.toml": UV_PROJECT})
    handles = []
    for number in range(20):
        write(drill, {"src/pkg/__init__.py": package(f"{number:02}")})
        # -I leaves out Muster's hook, so that only the workspace can make the value right.
        script = (
            "uv run show; sleep 0.3; .venv/bin/python -Ic 'import pkg; pkg.show()'; .venv/bin/show"
        )
        job = drill.job(run=script, setup="uv sync -q", env=offline[1], **ONE)
        handles.append(drill.cluster.submit(job))
    drill.cluster.control(until_idle=True)
    assert [lines_of(each.text(), 0) for each in handles] == [[f"{n:02}"] * 3 for n in range(20)]
    nodes = [each.info().nodes[0].name for each in handles]
    assert set(nodes) == {"node0", "node1"}
    assert 2 < sum("Running setup" in each.text() for each in handles) <= 4


def test_ten_jobs_with_one_code_set_up_once_and_only_a_lock_files_edit_does_again(drill, offline):
    write(
        drill, {"pyproject.toml": UV_PROJECT, "src/pkg/__init__.py": package("A"), "train.py": ""}
    )
    locking = drill.cluster.launch(
        drill.job(run="uv lock -q; cat uv.lock >copy", env=offline[1], **ONE)
    )
    assert locking.wait().succeeded
    lock = next(
        f for f in locking.fetch(drill.workdir.with_name("out")) if f.name == "copy"
    ).read_text()
    write(drill, {"uv.lock": lock})
    keys = {"run": "uv run show", "setup": "uv sync -q --locked", "env": offline[1], "nodes": 2}
    handles = [drill.cluster.submit(drill.job(nproc_per_node=1, **keys)) for _ in range(10)]
    drill.cluster.control(until_idle=True)
    assert [lines_of(each.text(), 1) for each in handles] == [["A"]] * 10
    assert sum(each.text().count("Running setup") for each in handles) == 2
    write(drill, {"train.py": "edited", "src/pkg/__init__.py": package("B")})
    assert run(drill, **keys) == (["B"], False)
    write(drill, {"uv.lock": lock + "\n"})
    assert run(drill, **keys) == (["B"], True)


def test_a_plain_install_with_a_native_part_follows_its_sources_and_nothing_else(drill, offline):
    native = (
        '#include <Python.h>\nstatic PyModuleDef def = {PyModuleDef_HEAD_INIT, "fast", "%s"};\n'
        "PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&def); }\n"
    )
    about = "packages=['pkg'], package_dir={'': 'src'}, ext_modules=[Extension('fast', ['fast.c'])]"
    write(
        drill,
        {
            "setup.py": SETUP_PY.format(about),
            "fast.c": native % "c1",
            "src/pkg/__init__.py": package("A"),
        },
    )
    write(drill, {"train.py": "import pkg, fast; print(pkg.VALUE, fast.__doc__)"})
    setup = f"python3 -m venv --without-pip .venv; . .venv/bin/activate; {offline[0]} ."
    keys = {"run": ["train.py"], "setup": setup, "activate": ". .venv/bin/activate"}
    assert run(drill, **keys) == (["A c1"], True)
    write(drill, {"train.py": "import pkg, fast; print(fast.__doc__, pkg.VALUE)"})
    assert run(drill, **keys) == (["c1 A"], False)
    write(drill, {"src/pkg/__init__.py": package("B"), "fast.c": native % "c2"})
    assert run(drill, **keys) == (["c2 B"], True)


def test_with_an_editable_install_outside_the_workspace_other_code_waits(drill, offline):
    write(drill, {"setup.py": SETUP_PY.format("packages=['pkg']"), "pkg/__init__.py": package("A")})
    setup = f"python3 -m venv --without-pip ~/env; . ~/env/bin/activate; {offline[0]} -e ."
    show = "~/env/bin/python -Ic 'import pkg; pkg.show()'"
    keys = {"setup": setup, "nodes": 1, "nproc_per_node": 1}
    first = drill.launch(run=f"{show}; until [ -e ~/go ]; do sleep 0.05; done; {show}", **keys)
    await_text(first, "] A")
    write(drill, {"pkg/__init__.py": package("B")})
    own_copy = "cd /; ~/env/bin/python -c 'import pkg; print(\"/runs/\" in pkg.__file__)'"
    second = drill.launch(run=f"{show}; {own_copy}", **keys)
    await_text(second, f"Waiting for job {first.id}, which has other code")
    drill.release("go")
    assert first.wait().succeeded
    assert second.wait().succeeded
    assert (lines_of(first.text(), 0), lines_of(second.text(), 0)) == (["A", "A"], ["B", "True"])
    assert "Running setup" not in second.text()


def test_ranks_see_what_setup_edited_and_no_job_changes_that_for_the_next(drill):
    write(drill, {"sub/wanted.txt": "1\n", "config": "a\n", "unwanted": "", "logs/keep": ""})
    setup = """
        (cd sub && cp wanted.txt ../installed); sed -i s/a/ab/ config; rm unwanted
        mkdir -p checkpoints; truncate -s 17M large; echo made >logs/setup
    """
    script = "cat installed config; ls checkpoints unwanted 2>/dev/null || true; wc -c <large; "
    script += "touch checkpoints/1"
    keys = {"run": script, "setup": setup}
    seen = ["1", "ab", "checkpoints:", str(17 << 20)]
    assert run(drill, **keys) == (seen, True)
    assert run(drill, **keys) == (seen, False)
    write(drill, {"sub/wanted.txt": "2\n"})
    seen[0] = "2"
    assert run(drill, run=script + "; echo x >large", setup=setup) == (seen, True)
    assert run(drill, **keys) == (seen, True)

    (drill.workdir / "logs/keep").unlink()
    (drill.workdir / "logs").rmdir()
    (drill.workdir / "logs").symlink_to("sub")
    assert run(drill, **keys) == (seen, True)


def test_a_process_that_setup_starts_is_there_for_every_job(drill):
    keys = {
        "setup": "sleep 1000 & echo $! >~/helper",
        "run": "kill -0 $(cat ~/helper) && echo alive",
    }
    assert run(drill, **keys) == run(drill, **keys) == (["alive"], True)
    drill.assert_clean()


def test_a_file_outside_the_workdir_never_changes_under_a_job(drill, tmp_path):
    script = "cat ~/cfg; until [ -e ~/go ]; do sleep 0.05; done; cat ~/cfg"
    handles = []
    for text in ("one", "two"):
        (tmp_path / "cfg").write_text(f"{text}\n")
        handles.append(
            drill.launch(run=script, files={"~/cfg": tmp_path / "cfg"}, nproc_per_node=1)
        )
        await_text(handles[-1], "] one" if text == "one" else "has other content in")
    drill.release("go")
    assert all(handle.wait().succeeded for handle in handles)
    assert [lines_of(handle.text(), 1) for handle in handles] == [["one"] * 2, ["two"] * 2]


def test_removing_a_job_frees_its_code_on_the_nodes_unless_another_has_it(drill):
    def holding():
        files = (path for host in drill.hosts for path in host.home.rglob("*") if path.is_file())
        return [path for path in files if b"confidential" in path.read_bytes()]

    write(drill, {"notes": "confidential"})
    keys = {"run": ["true"], "setup": "mkdir -p made"}
    first, second = (drill.finish(drill.launch(**keys)).id for _ in range(2))
    drill.cluster.job(first).remove()
    assert holding()
    drill.cluster.job(second).remove()
    assert holding() == []
    assert run(drill, run="cat notes", setup=keys["setup"]) == (["confidential"], False)


def test_variables_are_filled_in_once_and_only_ours(drill):
    script = """
        import json
        print(json.dumps([*sys.argv[1:], str(OUT), os.environ["PATH"], os.environ["TO"]]))
    """
    env = {"PATH": "/x:$PATH", "TO": "$MUSTER_OUTPUT_DIR/logs"}
    _, log = drill.run(script, run=["main.py", "$MUSTER_OUTPUT_DIR", "$HOME"], env=env, **ONE)
    given, home, out, path, to = json.loads(lines_of(log, 0)[0])
    assert (given, home, to) == (out, "$HOME", f"{out}/logs")
    assert path.startswith("/x:/")
    assert path.count("/x:") == 1


def test_setup_follows_the_variables_that_its_python_reads_and_the_jobs_own_folders(drill):
    write(drill, {"prepare.py": "import data", "data.py": "import os; print(os.environ['DATA'])"})
    keys = {"run": "cat made", "setup": "env -u PYTHONDONTWRITEBYTECODE python3 prepare.py >made"}
    assert run(drill, env={"DATA": "a"}, **keys) == (["a"], True)
    assert run(drill, env={"DATA": "b"}, **keys) == (["b"], True)
    scratch = {"run": "cat $MUSTER_SCRATCH_DIR/x", "setup": "echo x >$MUSTER_SCRATCH_DIR/x"}
    assert run(drill, **scratch) == run(drill, **scratch) == (["x"], True)
    assert run(drill, env={"DATA": "b"}, **keys) == (["b"], True)
    assert run(drill, env={"DATA": "b", "LR": "1"}, **keys) == (["b"], False)


def test_a_setup_that_cannot_run_twice_in_one_folder_starts_over(drill, offline):
    keys = {"run": "cat made", "setup": "uv venv -q; cp wanted made", "env": offline[1]}
    for text in "ab":
        write(drill, {"wanted": text})
        assert run(drill, **keys) == ([text], True)
    outcome, log = drill.run(run="true", setup="mkdir twice; mkdir twice", **ONE)
    assert (outcome.failure.cause, log.count("Running setup")) == ("setup", 2)


INSTALL = """
    site=$(python3 -c 'import site; print(site.getusersitepackages())')
    mkdir -p $site/pkg-1.dist-info; echo $VERSION >$site/version; echo $PWD >$site/pkg.pth
    echo "{\\"url\\": \\"file://$PWD\\"}" >$site/pkg-1.dist-info/direct_url.json; touch $site
"""
"""What `pip install --user -e .` leaves, in a fraction of its time."""
SHOW = (
    "cd ~/.local/lib/*/site-packages; echo $(cat version $(cat pkg.pth)/pkg/__init__.py); "
    "until [ -e ~/go ]; do sleep 0.05; done"
)


def test_two_checkouts_that_install_one_package_outside_each_run_their_own(
    loopback_hosts, drill_on, tmp_path
):
    drill = drill_on(loopback_hosts(1, slots=2))
    for name in "AB":
        (tmp_path / name / "pkg").mkdir(parents=True)
        (tmp_path / name / "pkg/__init__.py").write_text(name)
    a, b = ({"run": SHOW, "setup": INSTALL, "workdir": tmp_path / name, **ONE} for name in "AB")
    await_text(first := drill.launch(**a), "] A")
    await_text(second := drill.launch(**b), f"Waiting for job {first.id}")
    drill.release("go")
    assert first.wait().succeeded
    assert second.wait().succeeded
    assert lines_of(second.text(), 0) == ["B"]
    assert run(drill, **a) == (["A"], True)
    assert run(drill, **a) == (["A"], False)
    shutil.rmtree(drill.hosts[0].home / ".local")
    assert run(drill, **a) == (["A"], True)


def test_one_code_waits_only_for_a_variable_that_changes_what_is_installed_outside(
    loopback_hosts, drill_on
):
    drill = drill_on(loopback_hosts(1, slots=3))
    write(drill, {"pkg/__init__.py": "A"})
    handles = []
    for version, seed, text in (("1", "1", "] 1 A"), ("1", "2", "] 1 A"), ("2", "1", "other code")):
        env = {"VERSION": version, "SEED": seed}
        handles.append(drill.launch(run=SHOW, setup=INSTALL, env=env, **ONE))
        await_text(handles[-1], text)
    drill.release("go")
    assert all(handle.wait().succeeded for handle in handles)
    assert lines_of(handles[-1].text(), 0) == ["2 A"]


def test_nodes_with_one_home_install_in_turn_and_otherwise_at_once(
    loopback_hosts, drill_on, tmp_path
):
    (tmp_path / "home").mkdir()
    drill = drill_on(loopback_hosts(2, slots=1, env={"HOME": tmp_path / "home"}))
    alone = f"mkdir ~/busy; cat wanted; sleep 0.3; {INSTALL} rmdir ~/busy"
    together = "touch ~/$(cat wanted)$MUSTER_NODE; [ $(cat wanted) = b ] || exit 0;"
    together += " until [ -e ~/bnode0 -a -e ~/bnode1 ]; do sleep 0.05; done"
    for setup, text in itertools.product([together, alone], "ab"):
        write(drill, {"wanted": text})
        assert run(drill, run="true", setup=setup, nodes=2, timeout="20s") == ([], True)
