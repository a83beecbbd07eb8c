import os
import time

import pytest

from runner.backends.aws.scale_requests import ScaleRequest, ScaleRequests
from runner.store.folder import FolderStore


@pytest.fixture
def join(tmp_path):
    def joined(size, base, kept=()):
        board = ScaleRequests(
            FolderStore(tmp_path), "cluster", "gpu", ScaleRequest(size, base, list(kept))
        )
        board.join()
        return board

    return joined


def test_alone_it_goes_back_to_where_it_began(join):
    assert join(size=4, base=2).withdraw() == 2


def test_the_last_to_give_up_undoes_the_first_ones_growth(join):
    first = join(size=4, base=2, kept=["i-1", "i-2"])
    second = join(size=3, base=4, kept=["i-1", "i-2", "i-3"])
    assert first.withdraw() == 3
    assert (second.withdraw(), second.request.kept) == (2, ["i-1", "i-2"])


def test_what_another_was_granted_meanwhile_stays(join):
    first = join(size=4, base=2)
    join(size=3, base=4).grant()
    assert first.withdraw() == 3


def test_what_was_granted_earlier_does_not_count(join):
    join(size=4, base=0).grant()
    assert join(size=4, base=1).withdraw() == 1


@pytest.mark.parametrize(("age", "files"), [(600, 2), (200_000, 1)])
def test_a_killed_caller_does_not_count_and_is_forgotten(join, tmp_path, age, files):
    join(size=8, base=0)
    for path in tmp_path.rglob("*.json"):
        os.utime(path, (time.time() - age,) * 2)
    assert join(size=4, base=2).withdraw() == 2
    assert len(list(tmp_path.rglob("*.json"))) == files
