"""Tells two spirals apart, with DistributedDataParallel."""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=60)
parser.add_argument("--checkpoints", type=Path, default=Path("."))
options = parser.parse_args()

kind = "cuda" if torch.cuda.is_available() else "cpu"
print(f"Using {kind} device")
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if kind == "cuda" else "cpu")
dist.init_process_group("nccl" if kind == "cuda" else "gloo")
rank, world = dist.get_rank(), dist.get_world_size()
print(f"Process {rank} of {world}")


def spirals(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (count,), generator=random)
    radius = 0.5 + 2.5 * torch.rand(count, generator=random)
    angle = 2.5 * radius + torch.pi * labels
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    noise = 0.1 * torch.randn(count, 2, generator=random)
    return (points + noise).to(device), labels.to(device)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
optimizer = torch.optim.Adam(model.to(device).parameters(), 1e-2)

checkpoint, first_epoch = options.checkpoints / "last.pt", 1
if checkpoint.exists():
    saved = torch.load(checkpoint, map_location=device)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_epoch = saved["epoch"] + 1
    print(f"Resuming at epoch {first_epoch}")

replica = nn.parallel.DistributedDataParallel(model)
for epoch in range(first_epoch, options.epochs + 1):
    # Each process has data of its own.
    points, labels = spirals(1024, seed=epoch * world + rank)
    for inputs, targets in zip(points.split(128), labels.split(128), strict=True):
        loss = nn.functional.cross_entropy(replica(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if rank == 0:
        # Renamed into place, so that being killed here leaves the last one whole.
        draft = checkpoint.with_suffix(".draft")
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        torch.save(state, draft)
        draft.replace(checkpoint)
        # Once Stoker has seen a step, it can tell a stuck collective from a long one.
        progress = {"step": epoch, "total": options.epochs, "metrics": {"loss": loss.item()}}
        print(f"::progress {json.dumps(progress)}")

if rank == 0:
    points, labels = spirals(2048, seed=0)
    print(f"val_accuracy={(model(points).argmax(1) == labels).float().mean().item():.4f}")
    torch.save(model.state_dict(), "model.pt")
dist.destroy_process_group()
