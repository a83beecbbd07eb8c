"""Hugging Face's Trainer and torch.distributed.checkpoint, in which every rank writes."""

import pytest

from tests.e2e.frameworks.acceptance import Framework, SameAsPlainTorchrun, has

pytestmark = pytest.mark.slow


def trainer_saved(folder, step):
    names = ("trainer_state.json", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth")
    return has(folder / f"out/checkpoint-{step}", "model.safetensors", "scheduler.pt", *names)


def shards_saved(folder, step):
    return has(folder / f"saved/step-{step}", ".metadata", "__0_0.distcp", "__1_0.distcp")


FRAMEWORKS = {
    "trainer": Framework("hf_trainer.py", "env", trainer_saved),
    "sharded": Framework("sharded.py", "env", shards_saved),
}


@pytest.fixture(scope="module", params=FRAMEWORKS)
def framework(request):
    return FRAMEWORKS[request.param]


class TestSameAsPlainTorchrun(SameAsPlainTorchrun):
    pass
