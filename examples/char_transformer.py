"""Train a transformer on the characters of a text file, and generate more text."""

import argparse
from pathlib import Path

import numpy as np

import polytape as pt
import training_run
from polytape import nn, optim
from polytape.nn import functional as F
from polytape.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
from training_run import positive

HEADS, GENERATED_LENGTH = 4, 300


class Transformer(nn.Module):
    def __init__(self, alphabet: int, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.characters, self.positions = (
            nn.Embedding(alphabet, width),
            nn.Embedding(context, width),
        )
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, HEADS, 4 * width, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, alphabet)
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, tokens: pt.Tensor) -> pt.Tensor:
        """Return the logits of the next character at each position of (N, context) tokens."""
        x = self.characters(tokens) + self.positions.weight
        for block in self.blocks:
            x = block(x, is_causal=True)
        return self.head(self.norm(x))

    def loss(self, windows: pt.Tensor) -> pt.Tensor:
        logits = self(windows[:, :-1])
        return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), windows[:, 1:].reshape(-1))


def read(path: Path, min_length: int) -> tuple[list[str], np.ndarray]:
    """Return the text's alphabet, and the text as indices into it."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None
    if len(text) < min_length:
        raise ValueError(
            f"{path} has {len(text)} characters, and this --context needs {min_length}"
        )
    codes, tokens = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    return list(map(chr, codes)), tokens.astype(np.int32)


def main(options: argparse.Namespace) -> None:
    span, rng = options.context + 1, np.random.default_rng(options.seed)
    alphabet, tokens = read(options.text, 2 * span)
    training_text, held_out = np.split(tokens, [len(tokens) - max(len(tokens) // 10, span)])

    model = Transformer(len(alphabet), options.context, options.width, options.layers)
    optimizer = optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.99), weight_decay=0.1)
    warm_up = options.steps // 10 + 1
    phases = LinearLR(optimizer, 0.01, 1, warm_up), CosineAnnealingLR(optimizer, options.steps)
    schedule = SequentialLR(optimizer, phases, [warm_up])

    def windows(text: np.ndarray) -> np.ndarray:
        return text[rng.integers(len(text) - span + 1, size=(options.batch, 1)) + np.arange(span)]

    @pt.jit
    def train_step(batch: pt.Tensor) -> pt.Tensor:
        optimizer.zero_grad()
        with pt.autocast(pt.bfloat16, enabled=options.autocast):
            loss = model.loss(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        return loss

    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "rng": rng}
    training_run.train(options, tokens, lambda: train_step(windows(training_text)), **parts)

    @pt.jit
    def append_character(window: pt.Tensor) -> pt.Tensor:
        # The Gumbel-max trick: the argmax of logits plus this noise samples from their softmax.
        noise = -pt.log(-pt.log(pt.random.uniform(len(alphabet))))
        sampled = (model(window[None])[0, -1] / 0.8 + noise).argmax(keepdims=True)
        return pt.concat([window[1:], sampled.astype(window.dtype)])

    with pt.no_grad():
        loss_of = pt.jit(model.eval().loss)
        loss = np.mean([loss_of(windows(held_out)).item() for _ in range(8)])
        print(f"Loss on the held-out end of the text: {loss:.4f}. Generated text:\n")
        window = pt.asarray(held_out[: options.context])
        for _ in range(GENERATED_LENGTH):
            window = append_character(window)
            print(alphabet[window.numpy()[-1]], end="", flush=True)
        print()


if __name__ == "__main__":
    parser = training_run.parser_for(__doc__, "char", steps=500, batch=16)
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("--context", type=positive, default=64, help="context length in characters")
    parser.add_argument("--width", type=positive, default=64, help=f"a multiple of {HEADS}")
    parser.add_argument("--layers", type=positive, default=2, help="number of transformer layers")
    parser.add_argument("--autocast", action="store_true", help="run matmuls in bfloat16")
    training_run.run(main, parser)
