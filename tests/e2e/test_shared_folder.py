"""A job's folder on a `local` stack: one for all nodes, at one path, and all of it kept."""

import textwrap

import pytest

from runner import Cluster, Job
from tests import rig
from tests.e2e.drills import PRELUDE, await_text, lines_of
from tests.rig import wait_for
from tests.runner.node.outputs.folders import contents

pytestmark = pytest.mark.slow

MEET = """
def meet(name):
    Path(f"{name}.{RANK}.lock").touch()
    while not Path(f"{name}.{1 - RANK}.lock").exists():
        time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def stack():
    with rig.Project() as project:
        project.configure("local", {"pools": {"cpu": {"nodes": 2}}})
        project.up("local")
        yield project


@pytest.fixture
def cluster(stack, monkeypatch, tmp_path):
    stack.activate(monkeypatch)
    (code := tmp_path / "code").mkdir()

    def job(script, **keys):
        (code / "main.py").write_text(PRELUDE + MEET + textwrap.dedent(script))
        keys = {"launcher": "env", "nproc_per_node": 1, "grace": "2s", "run": ["main.py"], **keys}
        return Job(workdir=code, **keys)

    with Cluster.from_stack("local") as opened:
        opened.code, opened.new = code, job
        opened.start = lambda script, resume=None, **keys: opened.launch(
            job(script, **keys), resume=resume
        )
        yield opened


def fetched(handle, folder):
    handle.fetch(folder)
    return {name: data.decode() for name, data in contents(folder).items()}


def test_what_ranks_write_is_shared_kept_and_resumed_at_the_same_path(cluster, stack, tmp_path):
    for name in ("config", "todo", "notes", ".gitignore"):
        (cluster.code / name).write_text("out\n")
    script = """
        print(os.getcwd(), os.path.realpath(OUT))
        Path("out").mkdir(exist_ok=True)
        with open("out/log.csv", "a") as log:
            log.write(f"{RANK}\\n")
        if RANK == 1:
            Path("out/weights").write_text("trained")
            Path("config").write_text("the job's")
            Path("notes").write_text("the job's")
            Path("todo").unlink()
            Path("left-out.tmp").touch()
            (scratch := Path(os.environ["MUSTER_SCRATCH_DIR"], "w")).write_text("from scratch")
            Path("final.pt").symlink_to(scratch)
        meet("saved")
        print(Path("out/weights").read_text())
    """
    first = cluster.start(script, outputs_ignore=["*.tmp"])
    assert "Kept 5 output files (41 B)" in first.wait().report()
    found = fetched(first, tmp_path / "out")
    assert sorted(found.pop("out/log.csv")) == sorted("0\n1\n")
    assert found == {"out/weights": "trained", "final.pt": "from scratch"} | dict.fromkeys(
        ("config", "notes"), "the job's"
    )
    path, trained = lines_of(first.text(), 0)
    assert (lines_of(first.text(), 1), trained) == ([path, trained], "trained")

    (cluster.code / "notes").write_text("edited since")
    script = """
        print(os.getcwd(), os.path.realpath(OUT))
        texts = [Path(name).read_text() for name in ("config", "notes", "final.pt")]
        print(*texts, Path("todo").exists(), sep="|")
    """
    second = cluster.start(script, resume=first.id)
    assert second.wait().succeeded
    first.remove()
    third = cluster.start(script, resume=second.id)
    assert third.wait().succeeded
    for handle in (second, third):
        assert lines_of(handle.text(), 1) == [path, "the job's|edited since|from scratch|False"]
    assert contents(stack.muster_home / "runs") == {}
    assert not list(stack.muster_home.rglob("attempt-*/log"))


def test_jobs_of_one_chain_take_turns_and_a_sweeps_members_do_not(cluster, tmp_path):
    first = cluster.start("Path('count').write_text('1')")
    first.wait()
    script = f"""
        print("in", os.getcwd(), Path("count").read_text())
        meet("read")
        Path("count").write_text("2")
        while not Path("{tmp_path}/go").exists():
            time.sleep(0.02)
    """
    one = cluster.start(script, resume=first.id)
    await_text(one, "] in ", 2)
    other = cluster.start(script, resume=first.id)
    await_text(other, f"Waiting for job {one.id}")
    (tmp_path / "go").touch()
    assert one.wait().succeeded
    assert other.wait().succeeded
    assert lines_of(one.text(), 0) == lines_of(other.text(), 1)
    assert lines_of(other.text(), 0)[0].endswith(f"{first.id}/work 1")

    job = cluster.new("print(os.getcwd(), Path('count').read_text())", env={"A": "{A}"})
    members = cluster.submit_sweep(job, {"A": [1, 2]}, resume=first.id)
    cluster.control(until_idle=True)
    for member in members:
        assert lines_of(member.text(), 0)[0].endswith(f"{member.id}/work 1")


def test_without_a_shared_disk_each_node_has_its_own_and_both_are_kept(cluster, tmp_path):
    handle = cluster.start(
        "os.mkdir('out'); Path('out/x').write_text(str(RANK))", shared_disk=False
    )
    assert handle.wait().succeeded
    assert fetched(handle, tmp_path / "out") == {"out/x": "0", "out/x.node1": "1"}


def test_two_nodes_that_write_one_file_at_once_are_named(cluster):
    handle = cluster.start("log = open('both.txt', 'w'); time.sleep(1000)")
    await_text(handle, "are both writing both.txt")
    assert "shared_disk: false" in handle.cancel().report()


def test_what_a_job_adds_beside_setups_work_is_its_own_and_is_kept(cluster, tmp_path):
    (cluster.code / "src/pkg").mkdir(parents=True)
    (cluster.code / "src/pkg/__init__.py").write_text(
        "import pathlib\nROOT = pathlib.Path(__file__).resolve().parents[2]\n"
    )
    setup = """
        mkdir -p checkpoints; echo made >checkpoints/README; python3 -m venv --without-pip .venv
        echo "$PWD/src" >"$(echo .venv/lib/*/site-packages)/pkg.pth"
    """
    script = """
        import pkg
        print(sorted(os.listdir("checkpoints")))
        meet("looked")
        Path(f"checkpoints/{RANK}").write_text("saved")
        (pkg.ROOT / f"beside-source-{RANK}").write_text("saved")
    """
    for attempt in range(2):
        handle = cluster.start(script, setup=setup, activate=". .venv/bin/activate")
        assert handle.wait().succeeded, handle.text()
        assert lines_of(handle.text(), 1) == ["['README']"]
        names = {"checkpoints/0", "checkpoints/1", "beside-source-0", "beside-source-1"}
        assert fetched(handle, tmp_path / f"out{attempt}").keys() == names


def test_a_restart_goes_on_from_the_last_whole_state_and_continues_the_log(cluster, tmp_path):
    script = f"""
        import logging
        logging.basicConfig(filename=f"rank{{RANK}}.log", format="%(message)s", level="INFO")
        state = Path("ckpt.pt").read_text() if Path("ckpt.pt").exists() else None
        logging.info("found %s", state)
        meet("read")
        if ATTEMPT == 0 and RANK == 0:
            Path("ckpt.pt").write_text("step five")
            while not Path("{tmp_path}/go").exists():
                time.sleep(0.02)
            with open("ckpt.pt", "w") as file:
                file.write("ste")
                raise RuntimeError
        time.sleep(1000 * (ATTEMPT == 0))
    """
    handle = cluster.start(script, restarts=1)
    wait_for(lambda: "ckpt.pt" in fetched(handle, tmp_path / "out"), "the checkpoint to be stored")
    (tmp_path / "go").touch()
    assert handle.wait().attempts == 2
    log = "found None\nfound step five\n"
    assert fetched(handle, tmp_path / "out") == {
        "ckpt.pt": "step five",
        "rank0.log": log,
        "rank1.log": log,
    }
    assert "Restored as it was before an unfinished save: ckpt.pt" in handle.text()
    assert "Restored 3 output files, of which 2 were on this node's disk already" in handle.text()


def test_the_first_nodes_last_save_outlives_it(cluster, stack, tmp_path):
    script = """
        if RANK == 0:
            Path("saved.json").write_text("[1]")
            print("saved", os.getppid(), flush=True)
            job = next(HOME.glob(f".muster/nodes/*/jobs/{os.environ['MUSTER_JOB_ID']}"))
            supervisor = int((job / "attempt-0/supervisor.pid").read_text())
            about = Path(f"/proc/{supervisor}/stat").read_text()
            guardian = int(about.rpartition(")")[2].split()[1])
            for pid in (guardian, supervisor):
                os.kill(pid, signal.SIGKILL)
        time.sleep(1000)
    """
    handle = cluster.start(script, lost_after="2s")
    manifests = next(stack.muster_home.glob(f"store/*/*/jobs/{handle.id}")) / "manifests"
    wait_for(
        lambda: any("saved.json" in each.read_text() for each in manifests.glob("*.json")), "node 1"
    )
    assert handle.wait().state == "failed"
    assert fetched(handle, tmp_path / "out") == {"saved.json": "[1]"}
