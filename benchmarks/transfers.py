"""Code to the nodes, beside rsync, and a checkpoint to S3 and back, beside boto3."""

import filecmp
import gc
import itertools
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from benchmarks.checkpoint import BUCKET, REGION
from benchmarks.harness import Cost, Words, measure, race, report, run, run_chosen
from benchmarks.servers import Servers
from runner import Cluster, Job
from runner.node import wire

_edits = itertools.count()


def _write_project(hosts: Servers, files: int) -> None:
    for number in range(files):
        file = hosts.work / f"package{number % 50}" / f"module{number}.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text(f"value = {number}\n" * 100)


def _edit(hosts: Servers) -> None:
    (hosts.work / "package0" / "module0.py").write_text(f"edit = {next(_edits)}\n")


def _after_edit(hosts: Servers, *commands: Words) -> None:
    _edit(hosts)
    run(*commands)


def _rsync(hosts: Servers) -> list[Words]:
    words = ["rsync", "-a", "--delete", "-e", f"ssh -F {hosts.ssh_config}", f"{hosts.work}/"]
    return [[*words, f"{node.name}:copy"] for node in hosts]


def _bytes_sent(hosts: Servers, nodes: int) -> tuple[int, int]:
    """Of code, and of everything that a launch says to its nodes, before encryption."""
    _edit(hosts)
    with (
        Cluster.from_hosts(hosts.hostfile, ssh_config=hosts.ssh_config) as cluster,
        mock.patch.object(wire, "encode", wraps=wire.encode) as encode,
    ):
        job = Job(run=["true"], launcher="shell", workdir=hosts.work, nodes=nodes)
        assert cluster.launch(job).wait().succeeded
    messages = [call.args for call in encode.call_args_list]
    return sum(len(each[1]) for each in messages), sum(len(wire.encode(*m)) for m in messages)


def sync_after_one_edit() -> None:
    """Sync is part of a launch, so its cost is the difference from a launch of one file."""
    with Servers(8) as large, Servers(8) as small:
        _write_project(large, 5000)
        _write_project(small, 1)
        seconds = race(
            {
                "launch": lambda: _after_edit(large, large.launch("shell", "true")),
                "rsync": lambda: _after_edit(large, *_rsync(large)),
                "small launch": lambda: _after_edit(small, small.launch("shell", "true")),
                "small rsync": lambda: _after_edit(small, *_rsync(small)),
            },
            repeats=11,
        )
        report(
            "Sync of 5,000 files after one edit, to 8 nodes",
            seconds["launch"] - seconds["small launch"],
            {"rsync": seconds["rsync"], "rsync of one file": seconds["small rsync"]},
            1,
            f"; the whole launch {seconds['launch']:.2f} s",
        )
        for nodes in (8, 2):
            code, everything = _bytes_sent(large, nodes)
            print(f"  sent to {nodes} nodes: {code:,} bytes of code, {everything:,} in all")


@contextmanager
def _s3() -> Iterator[object]:
    """moto, and instance metadata with a role, in this process's environment."""
    import boto3
    from moto.s3.models import FakeKey
    from moto.server import ThreadedMotoServer

    from tests.rig.cloud.metadata import Metadata

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    instance = mock.Mock(role="node", metadata_options=SimpleNamespace(instance_metadata_tags=""))
    metadata = Metadata(mock.Mock(), instance, "AKIASIMULATED")
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": metadata.url,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "AKIASIMULATED",
        "AWS_SECRET_ACCESS_KEY": "simulated",
        "AWS_CONFIG_FILE": os.devnull,
    }
    # moto reads the whole object anew for each range, which would punish boto3's smaller parts.
    read, reading = FakeKey.value.fget, threading.Lock()

    def read_once(key: FakeKey) -> bytes:
        with reading:
            if len(vars(key).get("kept", b"")) != key.size or not key.size:
                key.kept = read(key)
            return key.kept

    with (
        mock.patch.dict(os.environ, env),
        mock.patch.object(FakeKey, "value", property(read_once, FakeKey.value.fset)),
    ):
        try:
            yield boto3.client("s3", REGION)
        finally:
            metadata.close()
            server.stop()


def checkpoint() -> None:
    with _s3() as s3, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (folder / "weights").open("wb") as file:
            file.writelines(os.urandom(10**6) for _ in range(2000))
        s3.create_bucket(Bucket=BUCKET)
        steps: dict[tuple[str, str], list[Cost]] = {}
        for tool in ("muster", "boto3") * 3:
            for action in ("save", "restore"):
                words = [sys.executable, "-m", "benchmarks.checkpoint", tool, action, name]
                steps.setdefault((tool, action), []).append(measure(words))
            assert filecmp.cmp(folder / "weights", folder / "restored", shallow=False)
            (folder / "restored").unlink()
            for stored in s3.list_objects_v2(Bucket=BUCKET)["Contents"]:
                s3.delete_object(Bucket=BUCKET, Key=stored["Key"])
            gc.collect()
    for action in ("save", "restore"):
        ours, theirs = (sorted(steps[tool, action])[1].seconds for tool in ("muster", "boto3"))
        memory = f"; {max(peak for _, peak in steps['muster', action]):.0f} MB (goal 300)"
        report(f"A 2 GB checkpoint on moto's S3, {action}", ours, {"boto3": theirs}, 1.2, memory)


if __name__ == "__main__":
    run_chosen(sync_after_one_edit, checkpoint)
