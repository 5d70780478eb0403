"""The options, progress bar, checkpoints and loss plot that two training examples share."""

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
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parser_for(
    description: str | None, name: str, steps: int, batch: int
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--device", help="one of `polytape devices`; the best if omitted")
    parser.add_argument("--steps", type=positive, default=steps, help="number of training steps")
    parser.add_argument("--batch", type=positive, default=batch, help="batch size")
    parser.add_argument("--seed", type=int, default=0, help="seed for weights and batches")
    parser.add_argument("--plot", type=Path, default=f"{name}_loss.png", help="loss plot file")
    parser.add_argument(
        "--checkpoint", type=Path, help="save here, and resume from it if it exists"
    )
    parser.add_argument("--save-every", type=positive, default=100, help="steps between saves")
    return parser


def train(
    options: argparse.Namespace, data: np.ndarray, step: Callable[[], pt.Tensor], **parts: Any
) -> None:
    """Resume from the checkpoint if it exists, run the remaining steps, and plot all the losses."""
    may_change = ("device", "plot", "checkpoint", "save_every", "idx", "text")
    settings = {name: str(x) for name, x in vars(options).items() if name not in may_change}
    settings["data's checksum"] = str(zlib.crc32(data.tobytes()))
    losses: list[float] = []
    if options.checkpoint and options.checkpoint.exists():
        extras = pt.load_checkpoint(options.checkpoint, **parts)
        for name, value in settings.items():
            saved = extras.get("settings", {}).get(name)
            if saved != value:
                sys.exit(
                    f"{options.checkpoint} is from a run whose {name} was {saved}, not {value}: "
                    "use the same setting, or another checkpoint"
                )
        losses = extras["losses"].tolist()
        print(f"Resumed from {options.checkpoint} after {len(losses)} steps")

    columns = *Progress.get_default_columns(), TextColumn("loss {task.fields[loss]:.4f}")
    with Progress(*columns, console=Console(stderr=True)) as progress:
        device = pt.current_engine().device.id
        task = progress.add_task(
            f"Training on {device}",
            total=options.steps,
            completed=len(losses),
            loss=losses[-1] if losses else np.nan,
        )
        for count in _chunk_sizes(len(losses), options.steps, options.save_every):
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


def _chunk_sizes(done: int, steps: int, save_every: int) -> Iterator[int]:
    while done < steps:
        count = min(10, steps - done, save_every - done % save_every)
        yield count
        done += count


def run(main: Callable[[argparse.Namespace], None], parser: argparse.ArgumentParser) -> None:
    """Run an example on its device. Errors are reported in one line, without a traceback."""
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
