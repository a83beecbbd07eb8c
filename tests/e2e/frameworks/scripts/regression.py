"""Data-parallel regression with momentum. torch.optim would double the time spent on imports."""

import torch
import torch.distributed as dist


def start():
    """The model, and each of its parameters' velocity."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    return model, {name: torch.zeros_like(each) for name, each in model.named_parameters()}


def train_step(model, velocity, step):
    torch.manual_seed(2 * step + dist.get_rank())
    inputs = torch.randn(8, 4)
    model.zero_grad()
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    for name, each in model.named_parameters():
        dist.all_reduce(each.grad)
        each.data -= 0.01 * velocity[name].mul_(0.9).add_(each.grad)
