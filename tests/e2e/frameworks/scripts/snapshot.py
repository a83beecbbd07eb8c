"""As in PyTorch's tutorial: rank 0 saves one file in place, and every rank loads it."""

from common import SAVE_EVERY, STEPS, digest, finish, pause_if_due, report

# isort: split
import os

import torch
import torch.distributed as dist
from regression import start, train_step

model, velocity = start()
first_step = 0
if os.path.exists("./snapshot.pt"):
    saved = torch.load("./snapshot.pt")
    model.load_state_dict(saved["model"])
    velocity, first_step = saved["velocity"], saved["step"]
report("started", step=first_step)

for step in range(first_step + 1, STEPS + 1):
    train_step(model, velocity, step)
    pause_if_due(step, first_step)
    if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
        state = {"model": model.state_dict(), "velocity": velocity, "step": step}
        torch.save(state, "./snapshot.pt")
finish(last=digest(model))
dist.destroy_process_group()
