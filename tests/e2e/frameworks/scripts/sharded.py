"""torch.distributed.checkpoint: numbered folders, of which rank 0 keeps the newest two."""

from common import SAVE_EVERY, STEPS, digest, finish, pause_if_due, report

# isort: split
import shutil
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from regression import start, train_step


def saved_steps():
    return sorted(int(each.name.removeprefix("step-")) for each in Path("saved").glob("step-*"))


model, velocity = start()
state = {"model": model.state_dict(), "velocity": velocity}
first_step = max(saved_steps(), default=0)
if first_step:
    dcp.load(state, checkpoint_id=f"saved/step-{first_step}")
report("started", step=first_step)

for step in range(first_step + 1, STEPS + 1):
    train_step(model, velocity, step)
    pause_if_due(step, first_step)
    if step % SAVE_EVERY == 0:
        dcp.save(state, checkpoint_id=f"saved/step-{step}")
        if dist.get_rank() == 0:
            for old in saved_steps()[:-2]:
                shutil.rmtree(f"saved/step-{old}")
finish(last=digest(model))
dist.destroy_process_group()
