"""Lightning and a plain script, in which rank 0 alone writes, and replaces one file."""

import pytest

from tests.e2e.frameworks.acceptance import Framework, SameAsPlainTorchrun, step_in

pytestmark = pytest.mark.slow


def lightning_saved(folder, step):
    return step_in(folder / "checkpoints/last.ckpt", "global_step") == step


def snapshot_saved(folder, step):
    return step_in(folder / "snapshot.pt", "step") == step


FRAMEWORKS = {
    "lightning": Framework("lightning_fit.py", "torchrun", lightning_saved),
    "snapshot": Framework("snapshot.py", "env", snapshot_saved),
}


@pytest.fixture(scope="module", params=FRAMEWORKS)
def framework(request):
    return FRAMEWORKS[request.param]


class TestSameAsPlainTorchrun(SameAsPlainTorchrun):
    pass
