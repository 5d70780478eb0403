import copy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import polytape as pt
from polytape import nn, optim
from polytape._runtime import context
from polytape.nn import functional as F
from tests.support import close, normal

FORMATS = ("float16", "int8", "int4", "fp8", "fp4")
DATA = Path(__file__).parent / "data"
GRIDS = {
    "int8": np.arange(-127, 128),
    "int4": np.arange(-8, 8),
    "fp8": np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn),
    "fp4": np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]),
}


def unpacked(module):
    """Return a copy whose weights are dequantized to plain tensors."""
    twin = copy.deepcopy(module)
    for layer in list(twin.modules()):
        for name, weight in list(vars(layer).items()):
            if isinstance(weight, nn.QuantizedWeight):
                setattr(layer, name, nn.Parameter(weight.dequantize()))
    return twin


@pytest.mark.parametrize(
    ("format", "row", "words"),
    [
        ("int8", [127, -127, 1, -1, 0, 2, 3, 64], [0xFF01817F, 0x40030200]),
        ("int4", [-8, 7, 1, -1, 0, 2, 3, -4], [0xC320F178]),
        ("fp8", [448, -448, 1, 2**-9, 0, 1.125, -2, 2**-6], [0x0138FE7E, 0x08C03900]),
        ("fp4", [6, -6, 0.5, 1, 0, 1.5, -3, 4], [0x6D3021F7]),
    ],
)
def test_codes_fill_words_from_the_low_bits(format, row, words, reference):
    state = nn.QuantizedWeight(np.float32([row]) / 4, format).state_dict()
    assert state[format].tolist() == [words]
    assert state["scales"].dtype == pt.bfloat16 and state["scales"].tolist() == [[0.25]]


@pytest.mark.parametrize("format", GRIDS)
def test_each_weight_rounds_to_the_nearest_code(format, reference):
    weight = normal(40, 64) * 10 ** normal(40, 1) * np.exp(normal(64))
    packed = nn.QuantizedWeight(weight, format, group=16)
    grid = GRIDS[format].astype(float)
    grid = np.concatenate([grid, -grid]) if format.startswith("fp") else np.append(grid, -8)
    scales = packed.scales.numpy().astype(float).repeat(16, 1)
    least = np.abs(weight[..., None] - scales[..., None] * grid).min(-1)
    assert (np.abs(packed.dequantize().numpy() - weight) <= least * (1 + 1e-4)).all()


@pytest.mark.parametrize(
    ("format", "bits", "error"),
    [
        ("float16", 16, 3e-4),
        ("int8", 8.5, 6e-3),
        ("fp8", 8.5, 0.03),
        ("int4", 4.5, 0.09),
        ("fp4", 4.5, 0.1),
    ],
)
def test_size_and_error(format, bits, error, reference):
    weight = normal(64, 256)
    weight[3] = 0
    packed = nn.QuantizedWeight(weight, format)
    assert packed.nbytes * 8 == bits * weight.size
    assert (packed.dequantize().numpy() - weight).std() < error
    assert not packed[3].numpy().any()


@pytest.mark.parametrize(("group", "scales"), [(8, 6), (32, 2), (128, 1), (None, 1)])
def test_groups_need_not_divide_a_row(group, scales, reference):
    packed = nn.QuantizedWeight(normal(3, 43), "int8", group=group)
    assert packed.scales.shape == (3, scales)
    close(packed.dequantize(), normal(3, 43), 0.02)


def test_linear_and_embedding_give_the_unpacked_weights_results(engine):
    x, bias, tokens = normal(2, 3, 43), normal(10), np.array([[9, 0], [3, 9]])
    weights = [nn.QuantizedWeight(normal(10, 43), format, group=16) for format in FORMATS]
    both = pt.jit(lambda x, t: [(F.linear(x, w, bias), F.embedding(t, w)) for w in weights])
    for format, (y, rows) in zip(FORMATS, both(x, tokens), strict=True):
        with pt.Engine("reference"):
            plain = nn.QuantizedWeight(normal(10, 43), format, group=16).dequantize().numpy()
        close(y, x @ plain.T + bias)
        np.testing.assert_array_equal(rows, plain[tokens])
    with pytest.raises(pt.IndexingError, match="embedding"):
        both(x, tokens + 1)[0][1].numpy()


@pytest.mark.parametrize("format", ["float16", "int4"])
def test_no_kernel_materializes_an_unpacked_weight(format, gpu):
    table = nn.quantize(nn.Embedding(512, 256), format, embeddings=format)

    def step(tokens):
        x = table(tokens).detach()
        x.requires_grad = True
        twice = F.linear(F.linear(x, table.weight)[:, :256], table.weight)
        return pt.grad((twice * twice).sum(), [x])[0] @ table.weight.T

    recorded, tokens = pt.jit(step), np.arange(16)
    assert recorded.program(tokens).arena_bytes < 512 * 256 * 2
    assert len(recorded.tape(tokens).to_bytes()) < table.weight.nbytes + 8192
    assert pt.jit(table).program(tokens).arena_bytes < 1024

    x = pt.asarray(normal(1, 256))
    with pt.Engine(gpu.device, strict=True, tune="off") as fresh:
        F.linear(x.to(fresh), table.to(fresh).weight).numpy()
        assert fresh.memory().peak_bytes < table.weight.nbytes * 1.25


LAYERS = {
    "conv": (lambda: nn.Conv2d(4, 6, 3, padding=1, groups=2), [(2, 4, 5, 5)]),
    "transposed": (lambda: nn.ConvTranspose1d(4, 6, 3, stride=2), [(2, 4, 5)]),
    "attention": (
        lambda: nn.MultiheadAttention(8, 2, bias=False),
        [(3, 2, 8), (5, 2, 8), (5, 2, 8)],
    ),
    "widths": (lambda: nn.MultiheadAttention(8, 2, kdim=4), [(3, 2, 8), (5, 2, 4), (5, 2, 8)]),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0), [(3, 2, 8)]),
    "lstm": (lambda: nn.LSTM(4, 6, bias=False, bidirectional=True, proj_size=3), [(3, 2, 4)]),
    "cell": (lambda: nn.GRUCell(4, 6), [(2, 4)]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_with_a_matrix_takes_a_quantized_one(name, reference):
    make, shapes = LAYERS[name]
    layer, inputs = nn.quantize(make(), "fp4", group=8), [normal(*shape) for shape in shapes]
    assert all(x.ndim == 1 for x in layer.parameters())
    found, expected = (module(*inputs) for module in (layer, unpacked(layer)))
    close(*(y[0] if isinstance(y, tuple) else y for y in (found, expected)))


def test_a_quantized_convolution_is_one_kernel(gpu):
    layer, x = nn.quantize(nn.Conv2d(8, 16, 3), "int8"), normal(1, 8, 10, 10)
    assert len(pt.jit(layer).program(x).kernels) == 1
    close(pt.jit(layer)(x), unpacked(layer)(x))


def test_layers_around_a_quantized_one_still_train(reference):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.quantize(nn.Linear(8, 3), "int4"))
    twin = unpacked(model)
    for module in (model, twin):
        (module(normal(5, 6)) ** 2).sum().backward()
    for name, parameter in model.named_parameters():
        close(parameter.grad, dict(twin.named_parameters())[name].grad)
    before = model[2].weight.dequantize()
    optim.SGD(model.parameters(), lr=0.1).step()
    close(model[2].weight.dequantize(), before, 0)


def tied():
    model = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 8), nn.Linear(8, 12))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize(("embeddings", "expected"), [(None, "int8"), ("fp4", "fp4")])
def test_tied_weights_stay_tied_in_the_embeddings_format(embeddings, expected, reference):
    model = nn.quantize(tied(), "int4", embeddings=embeddings)
    assert model[2].weight is model[0].weight
    assert [layer.weight.format for layer in model] == [expected, "int4", expected]


def test_quantizing_invalidates_a_recording(reference):
    model, tokens = tied(), np.arange(4)
    run = pt.jit(model)
    before = run(tokens)
    nn.quantize(model, "fp4")
    close(run(tokens), unpacked(model)(tokens))
    assert abs(run(tokens) - before).max() > 1e-3


def test_a_state_dict_fits_only_its_own_format(reference, tmp_path):
    model, other = (nn.quantize(tied(), "int8") for _ in range(2))
    pt.save_safetensors(tmp_path / "a.safetensors", model.state_dict())
    other.load_state_dict(pt.load_safetensors(tmp_path / "a.safetensors"))
    close(other([1, 2]), model([1, 2]), 0)
    with pytest.raises(pt.ArgumentError, match=r"lacks .*1\.weight\.fp8"):
        nn.quantize(tied(), "fp8").load_state_dict(model.state_dict())


def test_a_state_dict_fits_no_other_shape_that_packs_alike(reference):
    narrow, wide = (nn.quantize(nn.Linear(width, 4), "int8") for width in (40, 64))
    with pytest.raises(pt.ShapeError, match=r"\(0, 4, 40\), not \(0, 4, 64\)"):
        narrow.load_state_dict(wide.state_dict())


@pytest.mark.parametrize("format", ["float16", "int8"])
def test_casting_changes_the_result_dtype_but_not_the_packing(format, reference):
    model = nn.quantize(tied(), format)
    before, expected = model[0].state_dict(), model([1, 2])
    with pt.autocast():
        assert model([1, 2]).dtype == pt.bfloat16
    found = model.to(pt.bfloat16)([1, 2])
    assert found.dtype == pt.bfloat16
    close(found.astype(pt.float32), expected, 0.05)
    for key, tensor in model[0].state_dict().items():
        assert tensor.numpy().tobytes() == before[key].numpy().tobytes()


@pytest.mark.parametrize(("format", "bad"), [("int8", np.nan), ("fp4", np.inf), ("float16", 1e5)])
def test_a_weight_out_of_range_raises_and_nothing_changes(format, bad, reference):
    model = tied()
    with pt.no_grad():
        model[1].weight[2, 3] = bad
    with pytest.raises(pt.ArgumentError, match=rf"1\.weight: {format} cannot hold a weight of"):
        nn.quantize(model, format)
    assert all(isinstance(layer.weight, nn.Parameter) for layer in model)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.quantize(tied(), "int3"), "one of 'float16', 'int8'"),
        (lambda: nn.quantize(tied(), "int8", group=12), "multiple of 8"),
        (lambda: nn.quantize(nn.quantize(tied(), "int8"), "int4"), "not quantized yet"),
        (lambda: nn.quantize(normal(2, 2), "int8"), "takes a module"),
        (lambda: nn.QuantizedWeight(normal(8), "int8"), "at least two axes"),
        (lambda: nn.QuantizedWeight(np.float16([[65504]]), "fp4"), "cannot hold a weight of 655"),
        (lambda: nn.QuantizedWeight([[1, 2]], "int8"), "only floats"),
        (lambda: nn.quantize(nn.Linear(4, 2), "int8")(normal(3, 5)), r"\(3, 5\) and .* \(2, 4\)"),
        (lambda: nn.quantize(tied(), "int8")([12]), "12 is out of range"),
    ],
)
def test_bad_input_raises_a_clear_error(call, message, reference):
    with pytest.raises(pt.PolytapeError, match=message):
        call()


def test_skip_init_draws_no_random_numbers(reference):
    before = pt.random.get_rng_state()
    layer = nn.utils.skip_init(nn.Linear, 3, 2, dtype=pt.float16)
    np.testing.assert_array_equal(pt.random.get_rng_state(), before)
    assert (layer.weight.shape, layer.bias.dtype) == ((2, 3), pt.float16)
    layer.load_state_dict({"weight": np.ones((2, 3)), "bias": np.zeros(2)})
    assert layer(np.ones(3, np.float16)).tolist() == [3, 3]


def test_uninitialized_weights_can_be_cast_whatever_they_hold(engine, monkeypatch):
    class Dirty(context.Storage):
        def __init__(self, engine, nbytes):
            super().__init__(engine, nbytes)
            self.write(np.full(nbytes // 4, 1e30, np.float32))

    monkeypatch.setattr(context, "Storage", Dirty)
    layer = nn.utils.skip_init(nn.Linear, 3, 2)
    assert layer.bias.detach().tolist() == [np.float32(1e30)] * 2
    assert copy.deepcopy(layer).to(pt.bfloat16).to(pt.float16).weight.dtype == pt.float16
    layer.load_state_dict({"weight": np.ones((2, 3)), "bias": np.full(2, 1e30)})
    with pytest.raises(pt.DTypeError, match="'bias' has a value that does not fit"):
        layer.to(pt.float16)


def every_format():
    layers = nn.ModuleList(nn.Linear(20, 3, bias=False) for _ in FORMATS)
    for layer, format in zip(layers, FORMATS, strict=True):
        layer.weight = nn.QuantizedWeight(np.zeros((3, 20), np.float32), format, group=16)
    return layers


def test_stored_files_still_open(engine):
    """The files were written from `normal(3, 20)`, and hold the unpacked weights too."""
    layers, x = every_format(), normal(2, 20)
    state = pt.load_safetensors(DATA / "quantized1.safetensors")
    expected = x @ state.pop("unpacked").mT
    layers.load_state_dict(state)
    close(pt.jit(lambda x: pt.stack([layer(x) for layer in layers]))(x), expected)
    close(engine.run(pt.load(DATA / "quantized1.tape"), x), expected)
