"""What reaches the nodes, and what the user is told of the rest."""

import logging

from runner.cli.dry_run import print_dry_run
from runner.jobs.left_out import explain
from tests.runner.remote.trees import make


def test_a_job_is_told_what_stays_here(drill, tmp_path, caplog):
    make(make(drill.workdir, ".env data/a.csv"), {".gitignore": b"data/\n"})
    make(tmp_path, {"outside/x": b"through the link"})
    for name in ("dangling", "filled"):
        (drill.workdir / name).symlink_to("../outside")
    script = "print(open('filled/x').read(), os.path.exists('.env')); open('data/a.csv')"
    files = {"filled": str(drill.workdir / "filled")}
    with caplog.at_level(logging.WARNING, "muster"):
        outcome, log = drill.run(script, files=files, nodes=1)
    assert "through the link False" in log
    assert "Credentials stay here: .env. " in caplog.text
    assert "not sent: dangling -> ../outside. " in caplog.text
    (record,) = drill.cluster.dry_submit(drill.job(script))
    assert caplog.text.count("Credentials stay here") == 2
    assert explain(outcome.failure.excerpt, record.left_out) == (
        "data/a.csv was not sent: data/ was left out, because it matches `data/` in .gitignore, "
        "line 1. To send it, add `!data/a.csv` to .musterignore."
    )


def test_the_dry_run_lists_a_large_tree_in_a_few_lines(drill, capfd):
    make(drill.workdir, " ".join(f"src/many/{n}.py {n}.log" for n in range(300)) + " src/a.py")
    make(drill.workdir, {".gitignore": b"*.log\n"})
    print_dry_run(drill.cluster, drill.job("pass"), None, False)
    lines = [line.strip() for line in capfd.readouterr().out.split("\n\n")[0].splitlines()]
    assert lines[0].startswith("Sent: 303 files")
    assert lines[3:6] == ["0 B  src/a.py", "0 B  src/many/ (300 files)", "Left out:"]
    assert lines[6].endswith("and 294 more: it matches `*.log` in .gitignore, line 1")
