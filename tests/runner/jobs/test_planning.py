"""From a job to its tasks, with no cluster."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner import BadInput, Job, Node
from runner.domain.backend import Pool
from runner.domain.records import JobRecord
from runner.jobs import checks, placement
from runner.jobs.tasks import LAUNCHERS, tasks_for
from runner.node.workspace.shell import STRICT

POOLS = {
    name: Pool(name, nodes, 0, most, Node(name, name, ""))
    for name, nodes, most in (("head", 1, 1), ("gpu", 2, 4))
}


def counts(sizes, **keys):
    job = Job(**keys)
    return placement.counts_for(job, placement.pools_for(job, POOLS, "head"), sizes)


def test_the_head_is_left_out_unless_it_is_asked_for_or_the_job_is_ray():
    sizes = {"head": 1, "gpu": 3}
    assert counts(sizes) == {"gpu": 3}
    assert counts(sizes, pool="head") == {"head": 1}
    assert list(counts(sizes, launcher="ray").items()) == [("head", 1), ("gpu", 3)]
    assert counts({"gpu": 0}) == {"gpu": 2}
    assert counts(sizes, nodes=4) == {"gpu": 4}
    with pytest.raises(BadInput, match="may have only 4"):
        counts(sizes, nodes=5)


@given(st.sampled_from(sorted(LAUNCHERS)), st.lists(st.integers(1, 8), min_size=1, max_size=6))
def test_every_rank_is_on_exactly_one_node_and_no_launcher_sees_the_users_text(launcher, slots):
    job = Job(run=["USER-TEXT"], env={"A": "USER-TEXT"}, launcher=launcher)
    record = JobRecord(
        id="j",
        created=0,
        cluster="c",
        job=job.given(),
        command=job.run,
        code_hash="h",
        nodes=len(slots),
    )
    nodes = [Node(f"n{n}", "p", f"10.0.0.{n}", slots=count) for n, count in enumerate(slots)]
    tasks = tasks_for(
        record,
        0,
        [placement.share_of(job, node) for node in nodes],
        None,
        [None] * len(nodes),
        [{}] * len(nodes),
    )
    ranks = [rank for task in tasks for rank in task["launch"]["ranks"]]
    world = {"ray": 1, "shell": len(slots)}.get(launcher, sum(slots))
    assert [rank["env"]["RANK"] for rank in ranks] == [str(n) for n in range(world)]
    assert {(rank["env"]["WORLD_SIZE"], rank["env"]["MASTER_ADDR"]) for rank in ranks} == {
        (str(world), "10.0.0.0")
    }
    assert [task["slots"] for task in tasks] == slots
    assert "USER-TEXT" not in json.dumps([task["launch"] for task in tasks])


@pytest.mark.parametrize(
    ("run", "command"),
    [
        (["t.py", "a b"], ["python3", "t.py", "a b"]),
        ("t.py --lr $LR", [*STRICT, "python3 t.py --lr $LR"]),
        ("# it's\nt.py", [*STRICT, "# it's\npython3 t.py"]),
        (
            "pip install deepspeed; t.py --with torchrun",
            [*STRICT, "pip install deepspeed; t.py --with torchrun"],
        ),
        ("uv run --with deepspeed t.py", [*STRICT, "uv run --with deepspeed t.py"]),
        ("CONFIG=a.py make", [*STRICT, "CONFIG=a.py make"]),
    ],
)
def test_commands(run, command):
    assert checks.command_of(Job(run=run)) == command


@pytest.mark.parametrize(
    "run",
    [
        "torchrun t.py",
        ["python", "-m", "torch.distributed.run"],
        ["/bin/mpirun", "x"],
        "uv run --frozen torchrun t.py",
        "VAR=1 torchrun t.py",
        "cd sub &&\n  exec accelerate launch t.py",
        ["conda", "run", "-n", "env", "deepspeed", "t.py"],
        "if true; then python -u -m torch.distributed.run t.py; fi",
    ],
)
def test_one_launcher_in_another_is_refused(run):
    with pytest.raises(BadInput, match="--launcher shell"):
        checks.command_of(Job(run=run))
    assert checks.command_of(Job(run=run, launcher="shell"))
    assert checks.command_of(Job(run=run, launcher="env", nproc_per_node=1))


def test_a_script_must_be_among_what_is_sent():
    def check(run, **keys):
        checks.check_script(
            Job(run=run, **keys), {"src/t.py"}, "here", lambda name: name == "ignored.py"
        )

    for run in (
        ["./src/t.py"],
        "python -u src/t.py | tee log",
        ["/opt/x.py"],
        "python -m x",
        "$X.py",
    ):
        check(run)
    check(["cloned/t.py"], setup="git clone somewhere")
    for run, message in (
        (["python3", "t.py"], "Did you mean 'src/t.py'"),
        ("ignored.py", "would not be sent"),
    ):
        with pytest.raises(BadInput, match=message):
            check(run, setup="pip install torch")


def test_a_secret_written_into_the_job_is_refused():
    with pytest.raises(BadInput, match=r"Read \$TOKEN on the node"):
        checks.secrets_of(
            Job(run=["t.py", "--token=long-secret"], secrets=["TOKEN"]), {"TOKEN": "long-secret"}
        )


@pytest.mark.parametrize(
    "run", ["./go.sh", ["bash", "-x", "go.sh"], "cd . && A=1 ./go.sh x", "source go.sh; t.py"]
)
def test_a_shell_script_with_windows_line_ends_is_named(run):
    files = {"go.sh": b"#!/bin/sh\r\necho\r\n", "t.py": b"#!/usr/bin/python3\r\n"}
    with pytest.raises(BadInput, match=r"go\.sh has Windows line ends"):
        checks.check_line_ends(Job(run=run), lambda name: files.get(name, b""))
    checks.check_line_ends(Job(run=["./t.py", "go.sh"]), lambda name: files.get(name, b""))


@pytest.mark.parametrize("key", ["run", "setup"])
def test_backslashes_in_a_folded_string_are_refused(tmp_path, key):
    def command(style):
        keys = {"run": "true", key: f"{style}\n  python t.py \\\n  --lr '1 \\ 2'"}
        (tmp_path / "job.yaml").write_text("".join(f"{k}: {v}\n" for k, v in keys.items()))
        return checks.command_of(Job.from_file(tmp_path / "job.yaml"))

    assert command("|")
    with pytest.raises(BadInput, match=rf"write `{key}: \|`"):
        command(">-")
