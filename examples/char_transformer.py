"""Train a transformer on the characters of a text file, and let it write on."""

import argparse
from pathlib import Path

import numpy as np

import polytape as pt
import training_run
from polytape import nn, optim
from polytape.nn import functional as F
from polytape.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
from training_run import positive

HEADS, SAMPLE = 4, 300


class Transformer(nn.Module):
    def __init__(self, alphabet: int, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.characters, self.places = nn.Embedding(alphabet, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, HEADS, 4 * width, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, alphabet)
        for embedding in (self.characters, self.places):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, tokens: pt.Tensor) -> pt.Tensor:
        """The scores of the character after each of (N, context)."""
        x = self.characters(tokens) + self.places.weight
        for block in self.blocks:
            x = block(x, is_causal=True)
        return self.head(self.norm(x))

    def loss(self, windows: pt.Tensor) -> pt.Tensor:
        scores = self(windows[:, :-1])
        return F.cross_entropy(scores.reshape(-1, scores.shape[-1]), windows[:, 1:].reshape(-1))


def read(path: Path, least: int) -> tuple[list[str], np.ndarray]:
    """The alphabet, and the text as positions in it."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None
    if len(text) < least:
        raise ValueError(f"{path} has {len(text)} characters, and this --context needs {least}")
    codes, tokens = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    return list(map(chr, codes)), tokens.astype(np.int32)


def main(options: argparse.Namespace) -> None:
    span, rng = options.context + 1, np.random.default_rng(options.seed)
    alphabet, tokens = read(options.text, 2 * span)
    rest, held_out = np.split(tokens, [len(tokens) - max(len(tokens) // 10, span)])

    model = Transformer(len(alphabet), options.context, options.width, options.layers)
    optimizer = optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.99), weight_decay=0.1)
    warm_up = options.steps // 10 + 1
    phases = LinearLR(optimizer, 0.01, 1, warm_up), CosineAnnealingLR(optimizer, options.steps)
    schedule = SequentialLR(optimizer, phases, [warm_up])

    def windows(text: np.ndarray) -> np.ndarray:
        return text[rng.integers(len(text) - span + 1, size=(options.batch, 1)) + np.arange(span)]

    @pt.jit
    def learn(batch: pt.Tensor) -> pt.Tensor:
        optimizer.zero_grad()
        with pt.autocast(pt.bfloat16, enabled=options.autocast):
            loss = model.loss(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        return loss

    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "rng": rng}
    training_run.train(options, tokens, lambda: learn(windows(rest)), **parts)

    @pt.jit
    def written_on(window: pt.Tensor) -> pt.Tensor:
        # The largest of the scores plus Gumbel noise is a draw from their softmax.
        noise = -pt.log(-pt.log(pt.random.uniform(len(alphabet))))
        drawn = (model(window[None])[0, -1] / 0.8 + noise).argmax(keepdims=True)
        return pt.concat([window[1:], drawn.astype(window.dtype)])

    with pt.no_grad():
        loss_of = pt.jit(model.eval().loss)
        loss = np.mean([loss_of(windows(held_out)).item() for _ in range(8)])
        print(f"Loss on the held-out end of the text: {loss:.4f}. It goes on:\n")
        window = pt.asarray(held_out[: options.context])
        for _ in range(SAMPLE):
            window = written_on(window)
            print(alphabet[window.numpy()[-1]], end="", flush=True)
        print()


if __name__ == "__main__":
    parser = training_run.parser_for(__doc__, "char", steps=500, batch=16)
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("--context", type=positive, default=64, help="characters that it sees")
    parser.add_argument("--width", type=positive, default=64, help=f"a multiple of {HEADS}")
    parser.add_argument("--layers", type=positive, default=2, help="of the transformer")
    parser.add_argument("--autocast", action="store_true", help="multiply in bfloat16")
    training_run.run(main, parser)
