"""Trains a small byte-level language model on Python's own documentation.

Run it alone, or under any launcher that sets RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. Each
step's batch depends on the step's number alone, so neither the number of processes nor a restart
changes the result. It resumes from its last checkpoint. On TERM it saves one and exits with 143.
"""

import argparse
import os
import signal
import sys
import threading
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist

# DDP imports this. Done after the group is made, that would keep the group's threads alive, and
# they can abort the process as it exits.
import torch.distributed.nn
from torch import nn

CONTEXT = 8
GLOBAL_BATCH = 192

RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--checkpoint-every", type=int, default=10, help="steps; 0 for never")
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--step-delay", type=float, default=0.0, help="seconds to wait per step")
    return parser.parse_args()


def join_the_others() -> torch.device:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    else:
        torch.set_num_threads(1)  # the model is too small to gain from more
    if WORLD_SIZE > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def load_text() -> torch.Tensor:
    text = " ".join(word for name in sorted(topics) for word in topics[name].split())
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).long()


def build_model() -> nn.Module:
    """Predicts a byte from the CONTEXT bytes before it."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(256, 16),
        nn.Flatten(),
        nn.Linear(CONTEXT * 16, 128),
        nn.Tanh(),
        nn.Linear(128, 256),
    )


def share_of_batch(text: torch.Tensor, step: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(text) - CONTEXT, (GLOBAL_BATCH, 1), generator=generator)
    return text[starts[RANK::WORLD_SIZE] + torch.arange(CONTEXT + 1)]


def save(state: dict[str, object], path: Path) -> None:
    """Written aside and renamed, so that a crash never leaves half a file under the real name."""
    if RANK != 0:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f"{path.name}.tmp")
    with aside.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    aside.replace(path)


def resume(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """The last finished step. Rank 0 reads for all, as the nodes need not share a disk."""
    found = [torch.load(path, map_location="cpu") if RANK == 0 and path.exists() else None]
    if WORLD_SIZE > 1:
        dist.broadcast_object_list(found)
    if found[0] is None:
        return 0
    model.load_state_dict(found[0]["model"])
    optimizer.load_state_dict(found[0]["optimizer"])
    say(f"resumed from step {found[0]['step']}")
    return found[0]["step"]


def say(line: str) -> None:
    if RANK == 0:
        print(line, flush=True)


def train(arguments: argparse.Namespace, device: torch.device, terminated: threading.Event) -> int:
    text = load_text()
    model = build_model().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    checkpoint = arguments.out / "checkpoint.pt"
    finished = resume(checkpoint, model, optimizer)
    parallel = nn.parallel.DistributedDataParallel(model) if WORLD_SIZE > 1 else model
    say(f"training on {len(text)} bytes with {WORLD_SIZE} x {device.type}")

    for step in range(finished + 1, arguments.steps + 1):
        windows = share_of_batch(text, step).to(device)
        logits = parallel(windows[:, :-1])
        loss = nn.functional.cross_entropy(logits, windows[:, -1], reduction="sum") / GLOBAL_BATCH
        optimizer.zero_grad()
        (loss * WORLD_SIZE).backward()  # DDP averages gradients, and the shares should add up
        optimizer.step()
        time.sleep(arguments.step_delay)

        # TERM reaches the ranks at different moments, or only some of them, so they take a vote.
        totals = torch.tensor([loss.item(), terminated.is_set()], device=device)
        if WORLD_SIZE > 1:
            dist.all_reduce(totals)
        mean_loss, votes_to_stop = totals.tolist()
        due = arguments.checkpoint_every > 0 and step % arguments.checkpoint_every == 0
        if due or votes_to_stop:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save({"step": step, **state}, checkpoint)
        say(f"step {step} loss {mean_loss:.4f}")
        if votes_to_stop:
            say(f"terminated; saved a checkpoint at step {step}")
            return 128 + signal.SIGTERM

    final = arguments.out / "final.pt"
    save({name: weights.cpu() for name, weights in model.state_dict().items()}, final)
    say(f"saved {final}")
    return 0


def main() -> int:
    arguments = parse_arguments()
    device = join_the_others()
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    status = train(arguments, device, terminated)
    if WORLD_SIZE > 1:
        dist.barrier()  # a launcher may kill rank 0, still saving, when another rank exits
        dist.destroy_process_group()
    return status


if __name__ == "__main__":
    sys.exit(main())
