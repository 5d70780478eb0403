"""Train one digit classifier on several processes. The two marked lines make it data-parallel.

Usage: mpiexec -n 4 python examples/data_parallel.py [--device NAME...] [--checkpoint FILE]
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import polytape as pt
from polytape import nn, optim
from polytape.nn import functional as F
from polytape_distributed import mpi  # 1. Join the MPI job.
from polytape_models.digits import batches, load_digits

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--device", nargs="+", default=[None], help="assigned to ranks round-robin")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--checkpoint", type=Path, help="saved at each epoch, and resumed if it exists")
options = parser.parse_args()

pt.use(options.device[mpi.rank % len(options.device)])
pt.manual_seed(0)
train, held_out = load_digits(seed=0)
shuffling = np.random.default_rng(0)
model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10))
optimizer = optim.AdamW(model.parameters(), lr=3e-3)


@mpi.data_parallel(model, optimizer)  # 2. Split each batch, and average the gradients.
@pt.jit
def step(images: pt.Tensor, labels: pt.Tensor) -> pt.Tensor:
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    return loss


def print_once(text: str) -> None:
    if mpi.rank == 0:
        print(text)


print_once(
    f"{mpi.size} {'ranks' if mpi.size > 1 else 'rank'}, the first on {pt.current_engine().device}"
)
parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "shuffling": shuffling}
losses: list[float] = []
if options.checkpoint and mpi.broadcast(options.checkpoint.exists()):
    losses = pt.load_checkpoint(options.checkpoint, **parts)["losses"]
    print_once(f"resumed after epoch {len(losses)}")

while len(losses) < max(options.epochs, 1):
    losses.append(float(np.mean([step(*batch).item() for batch in batches(train, shuffling)])))
    if options.checkpoint:
        pt.save_checkpoint(options.checkpoint, losses=losses, **parts)
    print_once(f"epoch {len(losses)}: loss {losses[-1]:.6f}")

with pt.no_grad():
    accuracy = (model(held_out.images).argmax(1) == held_out.labels).mean()
print_once(f"held-out accuracy {accuracy:.1%}")
print_once(f"final loss {losses[-1]:.6f}")
