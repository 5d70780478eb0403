import numpy as np
import pytest

import polytape as pt
from polytape import nn, optim
from polytape.nn import functional as F
from tests.jit.support import counted
from tests.support import classifier_step, close, normal


def ones(*shape):
    return np.ones(shape, np.float32)


def test_an_axis_becomes_dynamic_when_its_size_changes(gpu):
    weight = pt.asarray(normal(16, 8))
    function, recordings = counted(lambda x: F.softmax(x @ weight, 1).sum(0))
    before = gpu.compilations
    for shape in ((3, 5), (4, 9), (2, 2), (7, 7), (70, 16), (3, 300), (3, 5)):
        x = normal(*shape, 16)
        scores = np.exp(x @ weight.numpy())
        close(function(x), (scores / scores.sum(1, keepdims=True)).sum(0), 1e-4)
    assert (len(recordings), gpu.compilations - before) == (2, 2)


def test_dynamic_false_records_each_shape(reference):
    seen = []
    function = pt.jit(lambda x: seen.append(type(x.shape[0])) or x + 1, dynamic=False)
    for size in (2, 3, 4, 2):
        function(ones(size))
    assert seen == [int] * 3


def test_sizes_that_were_equal_by_accident_may_differ_later(engine):
    function = pt.jit(lambda x, y: (x.sum(0)[:, None] * y.sum(1), x.shape == y.shape))
    for a, b in (((2, 2), (2, 2)), ((3, 3), (3, 3)), ((3, 4), (5, 6)), ((1, 4), (4, 1))):
        product, is_same = function(normal(*a), normal(*b))
        close(product, np.outer(normal(*a).sum(0), normal(*b).sum(1)))
        assert is_same is (a == b)


def test_a_size_of_one_broadcasts_in_a_later_call(engine):
    add = pt.jit(lambda x, y: x + y)
    for a, b in ((3, 3), (4, 4), (5, 1), (1, 6), (1, 1), (0, 1)):
        close(add(normal(a), normal(b)), normal(a) + normal(b))
    with pytest.raises(pt.ShapeError):
        add(ones(2), ones(3))


@pytest.mark.parametrize(
    "use",
    [
        lambda n: n + 1,
        lambda n: -n // 3,
        lambda n: n % 4,
        lambda n: n**2,
        lambda n: n**-0.5,
        lambda n: 7 / n,
        lambda n: max(n, 6),
        lambda n: len(range(n)),
        lambda n: float(np.sqrt(n)),
        lambda n: {5: 1.0}.get(n, 2.0),
        lambda n: int(f"{n}0"),
        lambda n: int(isinstance(n, int)),
        lambda n: int(type(n) is int),
        lambda n: [10, 20, 30][n % 3],
        lambda n: n.bit_length(),
    ],
)
def test_a_dynamic_size_acts_as_an_integer(reference, use):
    function = pt.jit(lambda x: x * use(x.shape[0]))
    for size in (2, 3, 4, 5, 8, 9, 5):
        close(function(ones(size)), ones(size) * use(size))


def test_a_branch_on_a_size_is_recorded_once_for_each_side(reference):
    function, recordings = counted(lambda x: x.sum() if x.shape[0] > 10 else -x.sum())
    sizes = (2, 3, 20, 4, 11, 10, 30)
    assert [function(ones(n)).item() for n in sizes] == [n if n > 10 else -n for n in sizes]
    assert len(recordings) == 3


def test_a_returned_size_is_a_plain_integer(reference):
    function = pt.jit(lambda x: (x.shape[0] * 2, x.shape))
    for size in (2, 3, 4):
        doubled, shape = function(ones(size))
        assert (doubled, shape) == (2 * size, (size,)) and {type(doubled), *map(type, shape)} == {
            int
        }


def test_the_warning_names_what_fixes_a_size(reference, caplog):
    function = pt.jit(lambda x: x / len(x))
    for size in range(1, 30):
        function(ones(size))
    (message,) = caplog.messages
    assert "x.shape[0]" in message and "len()" in message


def test_a_tape_serves_all_sizes_and_stores_its_weights_once(engine):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 2, 1)
    )
    dynamic = {"x": ("batch", None, "height", "width")}
    tape = pt.jit(lambda x: model(x), dynamic=dynamic).tape(ones(2, 3, 20, 20))
    assert tape.dimensions == ("batch", "height", "width") and len(tape.state) == 4
    program = engine.compile(tape.to_bytes())
    for batch, *sides in ((2, 20, 20), (1, 5, 33), (3, 18, 7), (0, 9, 9)):
        x = normal(batch, 3, *sides)
        close(program(x), model(x), 1e-4)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ((65, 65), "'batch' must be from 2 to 64, and axis 0 of 'x' is 65"),
        ((1, 1), "'batch' must be from 2 to 64"),
        ((5, 5), "'batch' must be a multiple of 2"),
        ((4, 6), "'batch' is 4 in axis 0 of 'x', and 6 in axis 0 of 'y'"),
    ],
)
def test_a_size_that_does_not_fit_names_its_dimension(reference, shapes, message):
    dynamic = {"x": [pt.Dim("batch", 2, 64, multiple_of=2)], "y": ["batch"]}
    function = pt.jit(lambda x, y: x + y, dynamic=dynamic)
    program = reference.compile(function.tape(ones(8), ones(8)).to_bytes())
    for call in (function, program):
        with pytest.raises(pt.ShapeError, match=message):
            call(*map(ones, shapes))
        assert call(ones(2), ones(2)).tolist() == [2, 2]


def test_a_tape_refuses_the_other_side_of_a_branch(reference):
    function = pt.jit(lambda x: x if x.shape[0] < 9 else -x, dynamic={"x": ["rows"]})
    program = reference.compile(function.tape(ones(3)).to_bytes())
    assert program(ones(8)).tolist() == [1] * 8
    with pytest.raises(pt.ShapeError, match=r"'rows' is 9, and test_dynamic.py:\d+"):
        program(ones(9))


def test_a_tape_does_not_silently_fix_a_declared_dimension(reference):
    with pytest.raises(pt.RecordingError, match="only one size of the dimension 'rows'"):
        pt.jit(lambda x: x / len(x), dynamic={"x": ["rows"]}).tape(ones(3))


@pytest.mark.parametrize(
    ("dynamic", "error", "message"),
    [
        (True, pt.ArgumentError, "dynamic is None, False, or a dict"),
        ({"x": "batch"}, pt.ArgumentError, "maps an argument's name to its axes"),
        ({"z": ["batch"]}, pt.ArgumentError, "dynamic names 'z'"),
        ({"x": {2: "batch"}}, pt.ShapeError, "axis 2 of 'x', which has 1 axes"),
    ],
)
def test_a_bad_declaration_is_reported(reference, dynamic, error, message):
    with pytest.raises(error, match=message):
        pt.jit(lambda x: x, dynamic=dynamic)(ones(3))


def test_training_with_changing_batches_matches_eager_training(engine):
    def losses(wrap):
        pt.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))
        step = wrap(classifier_step(model, optim.SGD(model.parameters(), lr=0.1)))
        found = [step(normal(n, 6), np.arange(n) % 3).item() for n in (4, 9, 6, 8, 3, 40, 4)]
        return [*found, *model[1].running_var.tolist()]

    found = losses(pt.jit)
    with pt.Engine("reference"):
        close(found, losses(lambda function: function), 1e-4)


def test_backward_passes_through_a_call_with_dynamic_sizes(engine):
    function = pt.jit(lambda x: (x[1:] * x[:-1]).mean())
    for size in (3, 5, 8):
        x = pt.asarray(ones(size), requires_grad=True)
        function(x).backward()
        close(x.grad, np.array([1, *[2] * (size - 2), 1]) / (size - 1))


def test_sizes_can_depend_on_data(engine):
    def select(x, count):
        kept = x[x > 0]
        return kept.sum() / (kept.shape[0] + 1), pt.nonzero(x > 1)[0], pt.arange(count.item()) * 2

    function, recordings = counted(select)
    first = normal(9), np.int32(3)
    program = engine.compile(pt.jit(select).tape(*first).to_bytes())
    for x, count in (
        first,
        (-first[0], np.int32(5)),
        (-ones(9), np.int32(0)),
        (ones(9) * 2, np.int32(1)),
    ):
        expected = x[x > 0].sum() / ((x > 0).sum() + 1), np.flatnonzero(x > 1), np.arange(count) * 2
        for call in (function, program):
            for pair in zip(call(x, count), expected, strict=True):
                close(*pair)
    assert len(recordings) <= 3


@pytest.mark.parametrize("select", [lambda x: x[x % 3 == 1], lambda x: pt.unique_values(x % 7 * x)])
def test_sizes_from_data_share_their_compilations(gpu, select):
    function, counts = pt.jit(select), []
    for size in (20, 21, 22, 30, 25):
        x = pt.arange(size)
        assert function(x).tolist() == select(x).tolist()
        counts.append(gpu.compilations)
    assert counts[1] == counts[-1]


def test_a_reshape_infers_a_size_beside_a_dimension(reference):
    pairs = pt.jit(lambda x: x.reshape(x.shape[0], -1, 2), dynamic={"x": ("rows", "columns")})
    assert reference.run(pairs.tape(ones(4, 6)), ones(3, 10)).shape == (3, 5, 2)


def test_many_sizes_share_their_memory(gpu):
    function = pt.jit(lambda x: pt.sort(pt.exp(x), axis=0).sum(), dynamic={"x": ["rows"]})
    for rows in (500, 499):
        function(ones(rows, 64)).item()
    before = gpu.memory().live_bytes
    for rows in range(440, 499):
        function(ones(rows, 64)).item()
    assert gpu.memory().live_bytes < 1.5 * before


def test_a_written_weight_reaches_the_first_run_of_a_new_size(gpu):
    weight = pt.asarray(normal(8, 8))
    function = pt.jit(lambda x: pt.tanh(x @ pt.exp(weight)) @ weight, dynamic={"x": ["rows"]})
    aliases = []
    for rows in (40, 30, 31, 30, 90, 20):
        x, w = normal(rows, 8), weight.numpy()
        close(function(x), np.tanh(x @ np.exp(w)) @ w, 1e-4)
        aliases.append(weight.detach())  # The write then moves the weight.
        weight.assign(weight * -0.9)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: x.sum(0), lambda x: x.sum(0)),
        (lambda x: pt.cumulative_sum(x, axis=0), lambda x: x.cumsum(0)),
        (lambda x: pt.concat([x, x[1:]]), lambda x: np.concatenate([x, x[1:]])),
        (lambda x: x.T @ x, lambda x: x.T @ x),
        (lambda x: pt.argmax(x, axis=0), lambda x: x.argmax(0)),
    ],
)
def test_eager_ops_stop_compiling_for_new_sizes(gpu, ours, theirs):
    def run(sizes):
        for size in sizes:
            close(ours(pt.asarray(normal(size, 5))), theirs(normal(size, 5)), 1e-4)
        return gpu.context.compiler.loader.counts["compiled"]

    assert run(range(70, 90)) == run(range(90, 128))


LAYERS = {
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "norms": lambda x: F.group_norm(F.layer_norm(x, 8), 2) + F.rms_norm(x, 8),
    "pooling": lambda x: F.avg_pool2d(x, 3, 2, 1) + F.adaptive_avg_pool2d(x, 1),
    "interpolate": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "pad": lambda x: F.pad(x, (1, 1, 2, 2), mode="reflect"),
    "statistics": lambda x: x.mean(2) + pt.std(x, axis=2) + pt.var(x, axis=(0, 2))[None],
    "triangle": lambda x: pt.tril(x @ x.mT) + pt.eye(x.shape[2]),
    "einsum": lambda x: pt.einsum("bhld,bhmd->blm", x, x),
    "shapes": lambda x: pt.tile(pt.stack([x, x]).reshape(-1, 8), (2, 1))[::-3],
    "ranges": lambda x: x * pt.linspace(0, 1, x.shape[2])[:, None] + pt.arange(x.shape[2])[:, None],
    "sorting": lambda x: pt.take_along_axis(x, pt.argsort(x, axis=2), axis=2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradient_keep_their_dimensions(reference, name):
    def function(x):
        return LAYERS[name](x), pt.grad(lambda x: pt.sin(LAYERS[name](x)).sum())(x)

    dynamic = {"x": {0: "batch", 2: "length"}}
    program = reference.compile(
        pt.jit(function, dynamic=dynamic).tape(ones(3, 4, 10, 8)).to_bytes()
    )
    for batch, length in ((3, 10), (1, 7), (4, 4), (8, 8), (2, 21)):
        x = pt.asarray(normal(batch, 4, length, 8))
        for pair in zip(program(x), function(x), strict=True):
            close(*pair, 1e-4)


def test_depthwise_convolutions_share_one_compilation_for_all_image_sizes(gpu):
    depthwise = [nn.Conv2d(16, 16, 3, stride, 1, groups=16) for stride in (1, 2)]
    model = nn.Sequential(depthwise[0], nn.ReLU(), nn.Conv2d(16, 16, 1), depthwise[1])
    tape = pt.jit(lambda x: model(x), dynamic={"x": ("n", None, "h", "w")}).tape(ones(2, 16, 9, 9))
    with pt.Engine(gpu.device.id, limits={"cpu": False}) as engine:
        program = engine.compile(tape)
        for batch, *sides in ((2, 20, 22), (3, 17, 12), (2, 9, 31)):
            x = normal(batch, 16, *sides)
            with pt.Engine("reference") as reference:
                expected = reference.run(tape, x).numpy()
            close(program(x), expected, 1e-4)
        assert engine.compilations == 1


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_narrow_indices_reach_a_dynamic_axis_of_any_size(gpu, dtype):
    take = pt.jit(lambda x, i: x[i], dynamic={"x": ["rows"]})
    limits = np.iinfo(dtype)
    for rows in (3, 100, 128, 129, 300, 70_000):
        x = np.arange(2 * rows, dtype=np.float32).reshape(rows, 2)
        i = np.array([1, max(limits.min, -rows), min(limits.max, rows - 1)], dtype)
        np.testing.assert_array_equal(take(x, i).numpy(), x[i])
    with pytest.raises(pt.IndexingError):
        take(x[:100], np.array([1, 2, 100], dtype)).numpy()
    assert gpu.compilations == 1


@pytest.mark.parametrize("modulus", [2, 3, 4, 8, 16])
def test_an_axis_can_be_a_remainder(gpu, modulus):
    def function(x):
        return x[:, : x.shape[1] % modulus].sum()

    with pt.Engine(gpu.device.id, limits={"cpu": False}, strict=True):
        compiled = pt.jit(function, dynamic={"x": ("batch", "length")})
        for length in (5, 7, 16, 17):
            close(compiled(normal(3, length)), function(normal(3, length)), 1e-4)


def test_all_sizes_that_empty_a_slice_share_a_compilation(gpu):
    def function(x):
        joined = pt.concat([x[:, :20] * 2, x[:, 20:]], axis=1)
        return joined.sum(axis=1) + x[:, 10:].sum(axis=1)

    compiled = pt.jit(function, dynamic={"x": ("batch", "length")})
    for length in (30, *range(2, 25), 11, 3, 40):
        x = normal(2, length)
        close(compiled(x), x.sum(1) + x[:, :20].sum(1) + x[:, 10:].sum(1), 1e-4)
    assert gpu.compilations == 3


def test_masks_do_not_compile_for_each_pattern_of_empty_results(gpu):
    def by_class(x, labels):
        return pt.stack([x[labels == i].sum(axis=0) for i in range(5)])

    compiled, rng, x = pt.jit(by_class), np.random.default_rng(0), normal(5, 4)
    for _ in range(40):
        labels = rng.integers(5, size=5)
        close(compiled(x, labels), [x[labels == i].sum(0) for i in range(5)])
    assert gpu.compilations <= 1 + 2 * 5


TYPE_TESTS = [
    lambda x: type(x.shape[0]) is int,
    lambda x: type(x.size + 1) in (int, float),
    lambda x: list(map(type, x.shape)) == [int],
]


@pytest.mark.parametrize("is_int", TYPE_TESTS)
@pytest.mark.parametrize("select", [lambda x: x, lambda x: x[x > 0]])
def test_the_type_of_a_size_is_int(reference, is_int, select):
    function = pt.jit(lambda x: x * (2 if is_int(select(x)) else 3))
    for x in ([1, 2], [1, -2], [1, 2, 3], [4, 5, 6, -7]):
        assert function(np.float32(x)).tolist() == [2 * item for item in x]


@pytest.mark.parametrize("is_int", TYPE_TESTS)
def test_taking_the_type_of_a_declared_dimension_raises(reference, is_int):
    with pytest.raises(pt.RecordingError, match=r"test_dynamic.py:\d+ .* use isinstance"):
        pt.jit(lambda x: x * (2 if is_int(x) else 3), dynamic={"x": ["n"]})(ones(2))


def test_a_function_with_dimensions_can_take_the_type_of_a_tensor(reference):
    function = pt.jit(lambda x: x * (type(x + 1) is pt.Tensor), dynamic={"x": ["n"]})
    assert function.tape(ones(2)).dimensions == ("n",)
