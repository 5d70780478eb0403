"""What the two training examples share: their options, progress, checkpoints and the loss plot."""

import argparse
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress, TextColumn

import polytape as pt

try:
    from matplotlib.figure import Figure
except ImportError:
    sys.exit('The loss plot needs matplotlib. In Polytape\'s folder: pip install ".[examples]"')


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, and is {text}")
    return int(text)


def parser_for(
    description: str | None, name: str, steps: int, batch: int
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--device", help="one of `polytape devices`; if left out, the best")
    parser.add_argument("--steps", type=positive, default=steps, help="of training")
    parser.add_argument("--batch", type=positive, default=batch, help="samples in a step")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the order")
    parser.add_argument("--plot", type=Path, default=f"{name}_loss.png", help="for the losses")
    parser.add_argument(
        "--checkpoint", type=Path, help="save here, and resume from it if it exists"
    )
    parser.add_argument("--save-every", type=positive, default=100, help="steps between saves")
    return parser


def train(
    options: argparse.Namespace, data: np.ndarray, step: Callable[[], pt.Tensor], **parts: Any
) -> None:
    """Take the steps that the checkpoint has not, and plot the losses of all."""
    elsewhere = ("device", "plot", "checkpoint", "save_every", "idx", "text")
    settings = {name: str(x) for name, x in vars(options).items() if name not in elsewhere}
    settings["data's checksum"] = str(zlib.crc32(data.tobytes()))
    losses: list[float] = []
    if options.checkpoint and options.checkpoint.exists():
        rest = pt.load_checkpoint(options.checkpoint, **parts)
        for name, value in settings.items():
            if (saved := rest.get("settings", {}).get(name)) != value:
                sys.exit(
                    f"{options.checkpoint} is of a run whose {name} was {saved}, and not {value}: "
                    "keep that as it was, or name another checkpoint"
                )
        losses = rest["losses"].tolist()
        print(f"Resumed from {options.checkpoint} after {len(losses)} steps")

    columns = *Progress.get_default_columns(), TextColumn("loss {task.fields[loss]:.4f}")
    with Progress(*columns, console=Console(stderr=True)) as progress:
        device = pt.current_engine().device.id
        task = progress.add_task(
            f"Training on {device}",
            total=options.steps,
            completed=len(losses),
            loss=(np.nan, *losses)[-1],
        )
        for count in _spans(len(losses), options.steps, options.save_every):
            # Reading a loss waits for the device, so several steps are queued first.
            losses += pt.stack([step() for _ in range(count)]).tolist()
            progress.update(task, completed=len(losses), loss=np.mean(losses[-count:]))
            due = len(losses) % options.save_every == 0 or len(losses) == options.steps
            if options.checkpoint and due:
                so_far = np.array(losses, np.float32)
                pt.save_checkpoint(options.checkpoint, **parts, settings=settings, losses=so_far)

    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training loss")
    axes.plot(range(1, len(losses) + 1), losses, linewidth=0.8)
    figure.savefig(options.plot)
    print(f"The loss went from {losses[0]:.4f} to {losses[-1]:.4f}: see {options.plot}")


def _spans(done: int, steps: int, save_every: int) -> Iterator[int]:
    while done < steps:
        yield (count := min(10, steps - done, save_every - done % save_every))
        done += count


def run(main: Callable[[argparse.Namespace], None], parser: argparse.ArgumentParser) -> None:
    """Run an example on its device. A failure is one line."""
    options = parser.parse_args()
    if options.seed < 0:
        parser.error("--seed cannot be negative")
    if options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error("--plot must end in .png, .svg or .pdf")
    try:
        for path in filter(None, (options.plot, options.checkpoint)):
            if not path.parent.is_dir():
                sys.exit(f"There is no folder {path.parent} to write {path.name} in")
        # Tuning may pick other kernels in another run, and those round differently.
        with pt.Engine(options.device, tune="off"):
            pt.manual_seed(options.seed)
            main(options)
    except (OSError, ValueError, pt.PolytapeError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted")
