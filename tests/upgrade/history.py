"""A stack as the released code leaves it: with finished jobs, a running one and a queued one."""

import json
import os
import tempfile
from pathlib import Path

from tests.rig import wait_for

SECRET = "hunter2 'quoted' $dollar"
WORK = {"nodes": 2, "slots": 2}
CONFIGS = {
    "local": {
        "backend": "local",
        "pools": {"work": WORK | {"idle_timeout": "1h"}, "batch": {"nodes": 1}},
        "queues": {"default": ["work"]},
    },
    # It has every kind of component, because their names are in the URNs.
    "aws": {
        "ttl": "8h",
        "access": "gateway",
        "pools": {
            "work": WORK | {"instance_type": "m7i.large", "idle_timeout": "1h"},
            "batch": {"instance_type": "c7g.large", "nodes": 1, "provision": "fleet"},
        },
        "queues": {"default": ["work"]},
    },
}

PRELUDE = """
set -e
out=$MUSTER_OUTPUT_DIR
reach() { touch "$MARKS/$1"; }
await() { until [ -e "$MARKS/$1" ]; do sleep 0.1 || true; done; }
"""
SCRIPTS = {
    "succeeded": r"""
        mkdir -p "$out/step 1/rank-$RANK"
        cd "$out/step 1/rank-$RANK"
        head -c 300000 /dev/urandom >weights
        : >empty
        printf '#!/bin/sh\n' >résumé.sh
        chmod 755 résumé.sh
        [ $RANK != 0 ] || ln -s "step 1/rank-0/weights" "$out/latest"
        echo "loss ≈ 0.$RANK"
        echo "a warning from $RANK" >&2
        # More than one page of the stored log.
        [ $RANK != 1 ] || seq -f '%01000g' 1100
    """,
    "failed": """
        echo half >"$out/half"
        python3 -c 'print("dividing"); 1 / 0'
    """,
    "cancelled": """
        trap 'echo saved >"$out/saved"; echo stopping; exit' TERM
        echo waiting
        reach cancellable
        await never
    """,
    "sweep": """
        echo "lr is $1" | tee "$out/lr"
    """,
    "running": """
        seq -f 'before %g' 50
        echo "before $RANK" >"$out/before-$RANK"
        reach running-$RANK
        await go
        seq -f 'after %g' 50
        echo "after $RANK" >"$out/after-$RANK"
    """,
    "queued": """
        echo "the token is $TOKEN"
        printf %s "$TOKEN" | sha256sum >"$out/digest"
    """,
    "resumed": """
        cd "$out"
        sha256sum latest "step 1"/*/weights
    """,
}


def python_files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.py")}


class Stack:
    """The commands for one stack, whichever code its project now runs."""

    def __init__(self, project, backend):
        self.project, self.cloud, self.name = project, project.cloud, backend
        self.marks, self.code = project.folder / "marks", project.folder / "code"
        self.marks.mkdir()
        self.code.mkdir()
        for name, script in SCRIPTS.items():
            (self.code / f"{name}.sh").write_text(PRELUDE + script)

    def run(self, command, *words, check=True, **options):
        words = (command, "--stack", self.name, *words)
        return self.project.runner(*words, check=check, timeout=120, **options)

    def spawn(self, command, *words, **options):
        return self.project.spawn_runner(command, "--stack", self.name, *words, **options)

    def json(self, command, *words, **options):
        return json.loads(self.run(command, "--json", *words, **options).stdout)

    def job(self, name, *words, pool="work", nodes=1, slots=1):
        """The flags and command of a job that runs one of `SCRIPTS`, once on each node."""
        shape = (f"--pool={pool}", f"--nodes={nodes}", f"--slots-per-node={slots}")
        keys = (f"--name={name}", f"--workdir={self.code}", f"--env=MARKS={self.marks}")
        return (*keys, *shape, "--launcher=shell", "--", "bash", f"{name}.sh", *words)

    def reached(self, *marks):
        wait_for(lambda: all((self.marks / mark).exists() for mark in marks), f"marks {marks}")

    def jobs(self):
        return {job["id"]: job for job in self.json("jobs")}

    def logs(self, job):
        """Its standard output and standard error, as bytes."""
        printed = self.run("logs", job, text=False)
        return printed.stdout, printed.stderr

    def outputs(self, job):
        """Path → a link's target, or a file's bytes and whether it is executable."""
        folder = Path(tempfile.mkdtemp(dir=self.project.folder))
        self.run("fetch", job, folder)
        return {
            str(path.relative_to(folder)): (
                path.readlink()
                if path.is_symlink()
                else (path.read_bytes(), os.access(path, os.X_OK))
            )
            for path in folder.rglob("*")
            if path.is_symlink() or path.is_file()
        }

    def machines(self):
        """The instances' ids, or the local nodes' SSH servers."""
        if self.cloud:
            return {node.id for node in self.cloud.nodes()}
        servers = {each.pid: each for each in self.project.processes() if each.name == "sshd"}
        # Each connection is a child of its server.
        return {pid for pid, each in servers.items() if each.parent not in servers}


class History:
    """The jobs that the released code leaves on a stack, and what it printed about them."""

    def __init__(self, stack):
        stack.project.configure(stack.name, CONFIGS[stack.name])
        self.steps = stack.project.steps_of_up(stack.name)
        self._finish_jobs(stack)
        self._leave_jobs(stack)

        self.jobs = stack.jobs()
        self.finished = [job_id for job_id, job in self.jobs.items() if job["ended"]]
        self.logs = {job_id: stack.logs(job_id) for job_id in self.finished}
        self.outputs = {job_id: stack.outputs(job_id) for job_id in self.finished}
        self.status, self.machines = stack.json("status"), stack.machines()
        self.trace = stack.project.take_trace()
        self.node_code = python_files(stack.project.released / "runner" / "node")
        homes = stack.cloud.folder if stack.cloud else stack.project.muster_home
        self.code_on_nodes = list(map(python_files, homes.glob("**/.muster/code/*/muster_node")))

    def _finish_jobs(self, stack):
        stack.run("launch", *stack.job("succeeded", nodes=2))
        stack.run("launch", *stack.job("failed", pool="batch"), check=False)
        self.verdict = stack.json("wait", "failed", check=False)
        stack.run("launch", "--detach", *stack.job("cancelled"))
        stack.reached("cancellable")
        stack.run("cancel", "cancelled")

        submitted = stack.run("submit", "--sweep=lr=0.1,0.2", *stack.job("sweep", "{lr}"))
        self.group = submitted.stdout.strip()
        # `--until-idle` would give the nodes back.
        controller = stack.spawn("controller")
        self.group_outcomes = stack.json("wait", self.group)
        controller.terminate()
        controller.communicate(timeout=60)

    def _leave_jobs(self, stack):
        running = stack.run("launch", "--detach", *stack.job("running", nodes=2))
        stack.reached("running-0", "running-1")
        # It needs a whole node, and the running job holds a slot of each.
        words = ("--secret=TOKEN", "--resume=succeeded", *stack.job("queued", slots=2))
        queued = stack.run("submit", *words, env={"TOKEN": SECRET})
        self.running, self.queued = running.stdout.strip(), queued.stdout.strip()
        # From here on, only the store has its code.
        (stack.code / "queued.sh").unlink()

    def id_of(self, name):
        return next(job_id for job_id, job in self.jobs.items() if job["name"] == name)
