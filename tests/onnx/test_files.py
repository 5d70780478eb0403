import hashlib

import onnx
import pytest

import polytape as pt
import polytape_onnx
from polytape_onnx import ModelError
from tests.onnx.support import parse
from tests.support import close, normal, python

TEXT = "g (float[1, 8] x) => (float[1, 8] y) { h = MatMul(x, a)\ny = MatMul(h, b) }"
A, B, X = normal(8, 8), normal(8, 8, seed=1), normal(1, 8)


@pytest.fixture
def path(tmp_path, reference):
    (folder := tmp_path / "modèle 1").mkdir()
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(parse(TEXT, a=A, b=B), folder / "m.onnx", **options)
    return folder / "m.onnx"


def edit(path, **entries):
    """Change the external data entries of the model's last tensor."""
    model = onnx.load(path, load_external_data=False)
    tensor = model.graph.initializer[-1]
    entries = {entry.key: entry.value for entry in tensor.external_data} | entries
    del tensor.external_data[:]
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value)
    path.write_bytes(model.SerializeToString())


def test_external_data_is_read_once_from_beside_the_model(path, caplog):
    model = polytape_onnx.load(path)
    (path.parent / "weights").unlink()
    close(model(x=X)["y"], X @ A @ B)
    assert not caplog.records


def test_a_tensor_in_an_attribute_can_be_external(tmp_path, reference):
    model = parse("g (int64[1] n) => (float[k] y) { y = ConstantOfShape(n) }")
    model.graph.node[0].attribute.append(
        onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(X[0, :1], "value"))
    )
    options = {"save_as_external_data": True, "convert_attribute": True, "size_threshold": 0}
    onnx.save(model, tmp_path / "m.onnx", **options)
    close(polytape_onnx.load(tmp_path / "m.onnx")(n=[2])["y"], X[0, [0, 0]])


def test_symlinks_as_in_the_hugging_face_cache_work(path, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "weights"):
        (snapshot / name).symlink_to(path.parent / name)
    close(polytape_onnx.load(snapshot / "m.onnx")(x=X)["y"], X @ A @ B)


def test_missing_or_truncated_external_data_raises(path):
    data = path.parent / "weights"
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"m.onnx: the tensor 'b'.*weights is truncated.* 511 b"):
        polytape_onnx.load(path)
    data.unlink()
    with pytest.raises(ModelError, match=r"the tensor 'a'.*weights is missing"):
        polytape_onnx.load(path)
    with pytest.raises(ModelError, match="load the model by its path"):
        polytape_onnx.load(path.read_bytes())


def test_data_that_is_too_long_gets_a_warning(path, caplog):
    (path.parent / "weights").write_bytes(bytes(5000))
    polytape_onnx.load(path)
    assert "another model's data" in caplog.text


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"length": "128"}, "takes 256 bytes, but the model gives it 128"),
        ({"offset": "-4"}, "at byte -4"),
        ({"offset": "many"}, "not a number"),
        ({"checksum": "0" * 40}, "checksum"),
        ({"location": ""}, "no valid location"),
        ({"location": "../other"}, "outside the model's folder"),
        ({"location": "{other}"}, "outside the model's folder"),
        ({"location": "link"}, "outside the model's folder"),
    ],
)
def test_mismatched_data_or_data_outside_the_folder_is_rejected(path, tmp_path, entries, message):
    (other := tmp_path / "other").write_bytes(bytes(512))
    (path.parent / "link").symlink_to(other)
    edit(path, **{key: value.format(other=other) for key, value in entries.items()})
    with pytest.raises(ModelError, match=message):
        polytape_onnx.load(path)


def test_tensors_can_overlap_up_to_a_limit(path):
    model = onnx.load(path, load_external_data=False)

    def repeat(numbers):
        for number in numbers:
            model.graph.initializer.append(model.graph.initializer[0])
            model.graph.initializer[-1].name = f"copy{number}"
        path.write_bytes(model.SerializeToString())
        return path

    close(polytape_onnx.load(repeat(range(12)))(x=X)["y"], X @ A @ B)
    with pytest.raises(ModelError, match="the tensors overlap"):
        polytape_onnx.load(repeat(range(12, 40)))


def test_a_correct_checksum_passes(path):
    edit(path, checksum=hashlib.sha1((path.parent / "weights").read_bytes()).hexdigest())
    close(polytape_onnx.load(path)(x=X)["y"], X @ A @ B)


def test_truncation_at_any_byte_is_reported(reference):
    model = parse(TEXT, a=A, b=B)
    del model.opset_import[1:]
    data = model.SerializeToString()
    for size in range(len(data)):
        with pytest.raises(ModelError, match="truncated"):
            polytape_onnx.load(data[:size])


def test_missing_files_lfs_pointers_and_short_tensors_raise(path):
    with pytest.raises(FileNotFoundError):
        polytape_onnx.load(path.with_name("absent.onnx"))
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match="Git LFS pointer"):
        pt.load(path)
    model = parse(TEXT, a=A, b=B)
    model.graph.initializer[0].raw_data = bytes(16)
    with pytest.raises(ModelError, match=r"'a', float32\[8, 8\]: its data does not fit"):
        polytape_onnx.load(model)


def test_onnx_is_imported_only_to_read_a_model(path):
    pt.load(path).save(path.with_name("m.tape"))
    code = """if True:
        import sys
        import polytape as pt
        pt.ones(1)
        assert "polytape_onnx" in sys.modules and "onnx" not in sys.modules
        sys.modules["onnx"] = None
        print(list(pt.current_engine().run(pt.load("m.tape"), pt.ones((1, 8)))))
        try:
            import polytape_onnx.backend
        except pt.PluginError:
            pt.load("m.onnx")
    """
    done = python("-c", code, cwd=path.parent)
    assert done.stdout == "['y']\n"
    assert 'Install the onnx extra: pip install ".[onnx]"' in done.stderr


@pytest.mark.parametrize(
    ("good", "message"),
    [
        (b"ij->ji", "Einsum 'y': its attribute equation"),
        (b"rows", "a size of 'x'"),
        (b"weights", "its location"),
    ],
)
def test_a_string_that_is_not_utf8_raises(good, message, path):
    text = 'g (float[rows, 8] x) => (y) { h = MatMul(x, a)\ny = Einsum<equation="ij->ji">(h) }'
    onnx.save(
        parse(text, a=A), path, save_as_external_data=True, location="weights2", size_threshold=0
    )
    path.write_bytes(path.read_bytes().replace(good, b"\xff" + good[1:]))
    with pytest.raises(ModelError, match=f"{message}.* is not UTF-8"):
        polytape_onnx.load(path)


def test_duplicate_initializers_and_attributes_are_rejected(reference):
    model = parse(TEXT, a=A, b=B)
    model.graph.initializer.append(onnx.numpy_helper.from_array(B, "a"))
    with pytest.raises(ModelError, match="the initializer 'a' twice"):
        polytape_onnx.load(model)
    with pytest.raises(ModelError, match="the attribute 'axis' twice"):
        polytape_onnx.load(parse("g (float[2, 2] x) => (y) { y = Softmax<axis=0, axis=1>(x) }"))
