"""The commands `polytape generate` and `polytape classify`."""

import json
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import polytape as pt
import polytape_models as models  # Its names are imported when they are first used.
from polytape.console import DeviceOption, JsonOption, print_json, print_table

_MODEL_HELP = "A model name on Hugging Face, or a folder."
_Dtype = Annotated[str, typer.Option(help="The compute dtype: float32, float16 or bfloat16.")]
_Format = Annotated[
    str | None, typer.Option(help="The weight format: float16, int8, int4, fp8 or fp4.")
]


def generate(
    model: Annotated[str, typer.Argument(help=_MODEL_HELP)],
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    device: DeviceOption = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Token limit. Default: the model's, or 128.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 is greedy. Default: the model's, or 0.8.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(min=1, help="Sample from the k most likely tokens.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(min=0, max=1, help="The probability mass for nucleus sampling.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=JSON", help="Override a generation setting."),
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    dtype: _Dtype = "float32",
    quantize: _Format = None,
    chat: Annotated[bool, typer.Option("--chat", help="Apply the model's chat template.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Continue a prompt with GPT-2 or a model of the Llama family."""
    times: list[float] = []
    generated: list[int] = []

    def timed(tokens: Iterator[int]) -> Iterator[int]:
        for token in tokens:
            times.append(time.perf_counter())
            generated.append(token)
            yield token

    options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    options["max_tokens"] = max_tokens
    options |= dict(map(_parse_setting, settings or ()))
    options["seed"] = secrets.randbits(32) if seed is None else seed
    start = time.perf_counter()
    with pt.Engine(device) as engine:
        network = models.load(model, dtype=dtype, quantize=quantize)
        generator, tokenizer = models.Generator(network), models.Tokenizer(model)
        prompt_tokens = tokenizer.chat(prompt) if chat else tokenizer.encode(prompt)
        tokens = generator.generate(prompt_tokens, **options)
        pieces = []
        for piece in tokenizer.stream(timed(tokens), after=prompt_tokens):
            pieces.append(piece)
            if not as_json:
                typer.echo(piece, nl=False, color=True)
    ended = generator.ended
    rate = (len(generated) - 1) / (times[-1] - times[0]) if len(generated) > 1 else None
    if as_json:
        counts = {"prompt_tokens": len(prompt_tokens), "tokens_per_second": rate, "ended": ended}
        print_json(
            {"device": engine.device.id, "text": "".join(pieces), "tokens": generated, **counts}
        )
        return
    typer.echo()
    noun = "token" if len(generated) == 1 else "tokens"
    report = f"{len(generated)} {noun} on {engine.device.id}"
    report += f", {rate:.1f} tokens/s" if rate else ""
    report += f"; the first after {times[0] - start:.1f} s" if times else ""
    report += f"; the context of {network.context} is full" if ended == "context" else ""
    typer.echo(report, err=True)


def _parse_setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise pt.ArgumentError(f"--set takes NAME=JSON, as in num_beams=1, not {text!r}") from None


def classify(
    image: Annotated[Path, typer.Argument(help="An image in any format that Pillow reads.")],
    model: Annotated[str, typer.Option(help=_MODEL_HELP)] = "timm/resnet18.a1_in1k",
    device: DeviceOption = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes to list.")] = 5,
    dtype: _Dtype = "float32",
    quantize: _Format = None,
    as_json: JsonOption = False,
) -> None:
    """List the most likely classes of an image, using a ResNet."""
    image.open("rb").close()  # Report a missing image before downloading a model.
    with pt.Engine(device) as engine:
        network = models.load(model, dtype=dtype, quantize=quantize)
        # Autotuning does not pay off for a single image.
        found = models.Classifier(network, tune="off")(image, top)
    if as_json:
        print_json({"device": engine.device.id, "classes": [x._asdict() for x in found]})
    else:
        rows = ((f"{x.probability:.1%}", x.number, x.label) for x in found)
        print_table(("probability", "class", "label"), rows)
