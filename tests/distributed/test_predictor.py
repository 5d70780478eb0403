"""`predictor`, called directly without Ray."""

import cloudpickle
import numpy as np
import onnx
import pytest

import polytape as pt
import polytape_onnx
from polytape import nn
from polytape._runtime.executor import DeviceExecutor
from polytape_distributed import predictor
from tests.onnx.support import parse
from tests.support import close, normal

pytestmark = pytest.mark.usefixtures("reference")
WEIGHT = normal(3, 2)
TEXT = "g (float[n, 3] x) => (float[n, 2] y) { y = MatMul(x, weight) }"


def tape_of(function, *examples):
    return pt.jit(function).tape(*examples or [normal(4, 3)])


def matmul_tape():
    weight = pt.asarray(WEIGHT)
    return tape_of(lambda x: {"y": x @ weight})


@pytest.mark.parametrize("kind", ["tape", "onnx"])
def test_batches_of_any_size_share_one_compilation(kind, engine, monkeypatch):
    model = matmul_tape() if kind == "tape" else polytape_onnx.load(parse(TEXT, weight=WEIGHT))
    compiled, runner = [], DeviceExecutor.compile
    monkeypatch.setattr(
        DeviceExecutor, "compile", lambda *a, **k: compiled.append(a) or runner(*a, **k)
    )
    worker_class = predictor(model, batch_size=4, device=engine.device.id, strict=True, tune="off")
    worker = cloudpickle.loads(cloudpickle.dumps(worker_class))()
    with worker.engine:
        for rows in (3, 4, 1, 9, 0):
            found = worker({"id": np.arange(rows), "x": normal(rows, 3)})
            assert list(found) == ["id", "y"] and found["id"].tolist() == list(range(rows))
            close(found["y"], normal(rows, 3) @ WEIGHT)
    assert len(compiled) == 1 and worker.engine.device == engine.device


def test_files_are_read_before_any_worker_starts(tmp_path):
    matmul_tape().save(tmp_path / "a.tape")
    external = {"save_as_external_data": True, "size_threshold": 0}
    onnx.save(parse(TEXT, weight=WEIGHT), tmp_path / "a.onnx", **external)
    models = (tmp_path / "a.tape", str(tmp_path / "a.onnx"), parse(TEXT, weight=WEIGHT))
    worker_class = [predictor(model, batch_size=4) for model in models]
    for path in tmp_path.iterdir():
        path.unlink()
    for worker in worker_class:
        close(worker()({"x": normal(5, 3)})["y"], normal(5, 3) @ WEIGHT)


@pytest.mark.parametrize("large", [1e5, 100_000])
def test_a_value_that_overflows_the_input_dtype_is_rejected(large):
    worker = predictor(tape_of(lambda x: -x, np.float16([1])))()
    assert worker({"x": [np.inf, 0.5]})["output"].tolist() == [-np.inf, -0.5]
    with pytest.raises(pt.DTypeError, match="holds 100000"):
        worker({"x": [1, large]})


def test_columns_are_converted_chosen_and_kept():
    def function(ids):
        return ids.astype(pt.bfloat16), ids.sum()

    worker = predictor(tape_of(function, np.int8([[1, 2]])), outputs="output.0", keep_inputs=True)
    lists = np.empty(2, object)
    lists[:] = [1, 2], np.int64([3, -4])
    found = worker()({"ids": lists})
    assert found["ids"] is lists and list(found) == ["ids", "output.0"]
    assert found["output.0"].dtype == np.float32 and found["output.0"].tolist() == [[1, 2], [3, -4]]


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ({"text": ["a"]}, pt.ArgumentError, r"no column 'ids'.*\['text'\]"),
        ({"ids": [[1, 2, 3]]}, pt.ShapeError, r"\(1, 3\).*'rows', 2"),
        ({"ids": [[1, 2], [3]]}, pt.ShapeError, "differ in shape"),
        ({"ids": [[1, 300]]}, pt.DTypeError, "holds 300"),
        ({"ids": [[1, 2.5]]}, pt.DTypeError, "holds float64"),
        ({"ids": [[1, None]]}, pt.DTypeError, "holds object"),
        ({"ids": [[1, 2]], "output": [0]}, pt.ArgumentError, "would replace"),
        ([[1, 2]], pt.DTypeError, "batch_format"),
    ],
)
def test_an_invalid_batch_raises_a_clear_error(batch, error, message):
    with pytest.raises(error, match=message):
        predictor(tape_of(lambda ids: ids + 1, np.int8([[1, 2]])))()(batch)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x.T,
        lambda x: x.T.astype(pt.bfloat16),
        lambda x: x.argmax(0),
    ],
)
def test_an_output_that_depends_on_other_rows_is_rejected(function):
    worker = predictor(tape_of(function, normal(8, 8)))()
    with pytest.raises(pt.ArgumentError, match="'output' depends on the other rows"):
        worker({"x": normal(8, 8)})
    with pytest.raises(pt.ArgumentError, match="not an instance"):
        cloudpickle.dumps(worker)


def test_an_unsuitable_model_is_rejected_before_any_worker_starts(reference):
    reshape = "g (float[6] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }"
    for model, options, error, message in [
        (tape_of(nn.Dropout()), {}, pt.ArgumentError, r"model.eval\(\)"),
        (tape_of(lambda x: x.sum(0)), {}, pt.ShapeError, "a column needs 4 rows"),
        (tape_of(lambda x, t: x / t, normal(4), 0.5), {}, pt.ShapeError, "'t' has no axis"),
        (matmul_tape(), {"batch_size": 8}, pt.ShapeError, "x has 4, batch_size has 8"),
        (matmul_tape(), {"outputs": ["z"]}, pt.ArgumentError, r"outputs \['y'\]"),
        (matmul_tape(), {"device": reference}, pt.DTypeError, "give a name"),
        (matmul_tape(), {"tune": "yes"}, pt.ArgumentError, "yes"),
        (parse(TEXT, weight=WEIGHT), {}, pt.ArgumentError, "give batch_size"),
        (parse(reshape), {}, pt.ArgumentError, "'shape' sets a shape"),
        (nn.ReLU(), {}, pt.DTypeError, "not a ReLU"),
    ]:
        with pytest.raises(error, match=message):
            predictor(model, **options)
