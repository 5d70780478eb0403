import json

import numpy as np
import pytest

import polytape as pt
import polytape_models as models
from polytape_models._sampling import sample_token
from tests.models.folders import TOKENS, weights_of, write_tokenizer
from tests.support import close

PROMPT = TOKENS[0, :5].tolist()


def greedy(model, prompt, count):
    """Decode greedily without a KV cache."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(model(tokens)[-1].argmax().item())
    return tokens[len(prompt) :]


@pytest.mark.parametrize(("name", "format"), [("gpt2", None), ("llama3", "int4")])
def test_greedy_tokens_and_their_logits(name, format, folder, engine):
    generator = models.Generator(models.load(folder(name), quantize=format))
    found = list(generator.generate(PROMPT, 6, temperature=0, stop=()))
    logits = generator.logits.numpy()
    with pt.Engine("reference"):
        model = models.load(folder(name), quantize=format)
        assert found == greedy(model, PROMPT, 6)
        close(logits, model(PROMPT + found[:-1])[-1], 1e-4)


def test_prompts_of_any_length_need_few_recordings(folder, reference):
    model, lengths = models.load(folder("gpt2")), []

    class Counting(models.GPT2):
        def forward(self, tokens, cache=None, **options):
            if cache is not None:
                capacity = cache.capacity
                lengths.append((len(tokens), capacity if pt.op.is_static(capacity) else "any"))
            return super().forward(tokens, cache, **options)

    model.__class__, generator = Counting, models.Generator(model)
    for length in (1, 16, 17, 200, 3, 64, 65, 250, 257, 300, 595, 513):
        prompt = np.resize(TOKENS, length).tolist()
        assert list(generator.generate(prompt, 3, temperature=0)) == greedy(model, prompt, 3)
    small = [(16, 256), (1, 256), (64, 256), (256, 256)]
    assert lengths == [*small, (256, "any"), (1, "any")]


def test_a_growing_kv_cache_is_not_compiled_for_each_capacity(folder, gpu):
    generator, counts = models.Generator(models.load(folder("gpt2")), capacity=20), []
    for count in (2, 30, 50, 90):
        found = list(generator.generate(PROMPT[:2], count, temperature=0, stop=()))
        counts.append(gpu.compilations)
    with pt.Engine("reference"):
        assert found == greedy(models.load(folder("gpt2")), PROMPT[:2], 90)
    assert counts[-1] == counts[1]


def test_a_text_ends_at_a_stop_token_or_with_the_context(folder, reference):
    model = models.load(folder("llama3"))
    generator, expected = models.Generator(model), greedy(model, PROMPT, 60)
    assert list(generator.generate(PROMPT, 1000, temperature=0, stop=())) == expected
    model.stop_tokens = (expected[3],)
    assert (
        list(generator.generate(PROMPT, temperature=0)) == expected[: expected.index(expected[3])]
    )
    assert list(generator.generate(PROMPT, 0)) == []
    assert list(generator.generate(PROMPT, temperature=0, stop=expected[0])) == []
    with pytest.raises(pt.ShapeError, match=r"prompt of 65 tokens exceeds .* context of 64"):
        generator.generate([1] * 65)


def test_a_seed_makes_sampling_repeatable(folder, reference):
    generator = models.Generator(models.load(folder("gpt2")))

    def drawn(**options):
        return list(generator.generate(PROMPT, 12, stop=(), **options))

    assert drawn(seed=1) == drawn(seed=1) != drawn(seed=2)
    pt.manual_seed(3)
    first = drawn()
    assert first != drawn()
    pt.manual_seed(3)
    assert first == drawn()
    assert drawn(top_k=1) == drawn(top_p=1e-9) == drawn(temperature=1e-60) == drawn(temperature=0)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ((1.0,), [0.1, 0.4, 0.05, 0.3, 0.15, 0]),
        ((0.5,), [0.01, 0.16, 0.0025, 0.09, 0.0225, 0]),
        ((1.0, np.int32(3), 1.0), [0, 0.4, 0, 0.3, 0.15, 0]),
        ((1.0, np.int32(6), 0.75), [0, 0.4, 0, 0.3, 0.15, 0]),
        ((1.0, np.int32(3), 0.75), [0, 0.4, 0, 0.3, 0, 0]),
    ],
)
def test_sampled_tokens_follow_the_distribution(options, weights, reference):
    logits = pt.log(pt.asarray([0.1, 0.4, 0.05, 0.3, 0.15, 0])) + 7
    seed = pt.asarray(np.uint32(0))
    draw = pt.jit(lambda *options: sample_token(logits, seed, *options))
    counts = np.bincount([draw(*options).item() for _ in range(1000)], minlength=6)
    expected = 1000 * np.array(weights) / sum(weights)
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all()


def test_a_device_samples_the_same_tokens_as_the_reference(engines, backend):
    found = []
    for name in ("reference", backend):
        with engines(name).activate():
            logits, seed = (
                pt.asarray(TOKENS.ravel() / np.float32(60), dtype=pt.float32),
                pt.asarray(np.uint32(5)),
            )
            draw = pt.jit(sample_token)
            found.append([draw(logits, seed, 0.7, np.int32(9), 0.9).item() for _ in range(30)])
    assert found[0] == found[1] and len(set(found[0])) > 3


def test_a_generator_follows_a_change_of_its_model(folder, reference):
    generator = models.Generator(model := models.load(folder("llama3")))
    for change in (lambda: None, lambda: pt.nn.quantize(model, "fp4"), lambda: model.to("float64")):
        change()
        assert list(generator.generate(PROMPT, 4, temperature=0)) == greedy(model, PROMPT, 4)


def test_a_new_generation_invalidates_an_earlier_iterator(folder, reference):
    generator = models.Generator(models.load(folder("gpt2")))
    first = generator.generate(PROMPT)
    generator.generate([1, 2])
    with pytest.raises(pt.ArgumentError, match="has started another generation"):
        next(first)


def test_logits_that_are_not_finite_give_no_token(folder, reference):
    weights = weights_of("gpt2")
    weights["transformer.wte.weight"][250] = np.nan
    with pytest.raises(models.ModelError, match="not finite"):
        next(models.Generator(models.load(folder("gpt2", weights))).generate([1], temperature=0))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_k": 0},
        {"top_p": 0},
        {"seed": -1},
        {"max_tokens": 1.5},
    ],
)
def test_an_invalid_option_is_named_in_the_error(options, folder, reference):
    with pytest.raises(pt.PolytapeError, match=next(iter(options))):
        models.Generator(models.load(folder("gpt2"))).generate(PROMPT, **options)


def test_a_stream_never_splits_a_character(folder):
    tokenizer, text = models.Tokenizer(write_tokenizer(folder("gpt2"))), "a 日本 é🙂"
    assert tokenizer.encode(text) == [*text.encode()] and tokenizer.encode("") == [299]
    assert list(tokenizer.stream([*text.encode(), 299], after=[*"é🙂!".encode()])) == list(text)
    assert list(tokenizer.stream([97, 0xE6])) == ["a", "\N{REPLACEMENT CHARACTER}"]


def test_a_stream_continues_a_prompt_of_byte_fallback_tokens(folder):
    """Llama 2's decoder corrupts a whole run of bytes if one of them is out of place."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
    stored = {"version": "1.0", "model": model, "decoder": {"type": "ByteFallback"}}
    (folder("gpt2") / "tokenizer.json").write_text(json.dumps(stored))
    pieces = models.Tokenizer(folder("gpt2")).stream("語です".encode(), after="日本".encode())
    assert list(pieces) == list("語です")


def test_the_tokenizers_settings_can_add_a_first_space(folder):
    path = write_tokenizer(folder("gpt2"), add_prefix_space=True)
    assert models.Tokenizer(path).encode("hi") == [*b" hi"]


def test_a_chat_template_is_applied(folder):
    template = (
        "{% for m in messages %}\n{{ m.role }}:{%- generation %}{{ m.content }}"
        "{% endgeneration %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}>{% endif %}"
    )
    path = write_tokenizer(folder("gpt2"), chat_template=template, eos_token={"content": "<end>"})
    assert models.Tokenizer(path).chat("hi") == [*b"user:hi", 299, *b">"]
    assert models.Tokenizer(path).chat("hi", add_generation_prompt=False)[-1] == 299
    (path / "chat_template.jinja").write_text("{{ messages[-1] | tojson }}")
    message = {"role": "system", "content": "<é"}
    assert models.Tokenizer(path).chat([message]) == [
        *'{"role": "system", "content": "<é"}'.encode()
    ]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_failing_template_raises_a_model_error(template, message, folder):
    with pytest.raises(models.ModelError, match=message):
        models.Tokenizer(write_tokenizer(folder("gpt2"), chat_template=template)).chat("hi")
