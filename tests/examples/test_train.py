import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from .training import (
    DEFAULT_STEPS,
    TOLERANCE,
    TRAIN,
    assert_loss_falls,
    assert_matches_reference,
    distance_from_reference,
    losses,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def start(tmp_path):
    """Starts ranks that each have an output folder of their own, as on separate nodes."""

    def start_ranks(count, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        ranks = []
        for rank in range(count):
            env = os.environ | {
                "RANK": str(rank),
                "WORLD_SIZE": str(count),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(port),
                "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
                "CUDA_VISIBLE_DEVICES": "",
            }
            command = [sys.executable, TRAIN, f"--out={tmp_path / str(rank)}", *arguments]
            ranks.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
            cleanup.enter_context(ranks[-1])
            cleanup.callback(ranks[-1].kill)
        return ranks

    with ExitStack() as cleanup:
        yield start_ranks


def test_a_terminated_run_resumes_on_more_ranks_and_matches_one_process(start, tmp_path):
    ranks = start(2, "--step-delay", "0.5", "--checkpoint-every", "0")
    before = ""
    while not losses(before):
        line = ranks[0].stdout.readline()
        assert line, "rank 0 ended early"
        before += line
    ranks[1].terminate()
    before += ranks[0].stdout.read()
    assert [rank.wait() for rank in ranks] == [143, 143]
    assert os.listdir(tmp_path / "0") == ["checkpoint.pt"]

    ranks = start(3)
    after = ranks[0].stdout.read()
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    assert f"resumed from step {max(losses(before))}\n" in after
    assert [*losses(before), *losses(after)] == list(range(1, DEFAULT_STEPS + 1))
    assert_loss_falls(before + after)
    assert_matches_reference(tmp_path / "0" / "final.pt")


def test_the_tolerance_would_notice_one_lost_step(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "MUSTER_OUTPUT_DIR"}
    command = [sys.executable, TRAIN, "--steps", str(DEFAULT_STEPS - 1)]
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    assert distance_from_reference(tmp_path / "out" / "final.pt") > 50 * TOLERANCE
