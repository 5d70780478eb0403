"""Long and deep models load, and a tiny model cannot demand much time or memory."""

import pickle

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import polytape as pt
import polytape_onnx
from polytape_onnx import ModelError
from polytape_onnx._limits import MAX_NESTING
from tests.onnx.support import one_node, parse
from tests.support import normal, slow_if

pytestmark = pytest.mark.usefixtures("reference")
HEAD = "g (float[2] x) => (float[2] y)"
HUGE = 2**30


def calling(depth, body, leaf="b = Neg(a)"):
    """Build a chain of functions in which each `body` calls the next, ending in `leaf`."""
    bodies = [body.replace("Next", f"local.F{i + 1}") for i in range(depth - 1)] + [leaf]
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    functions = "\n".join(f"{header} F{i} (a) => (b) {{ {x} }}" for i, x in enumerate(bodies))
    return parse(f"{HEAD} {{ y = local.F0(x) }}\n{functions}")


def branching(depth):
    model = parse("g (float[2] x, bool c) => (float[2] y) { y = Neg(x) }")
    graph = model.graph
    for level in range(depth):
        node = graph.node[0]
        node.op_type, node.input[0] = "If", "c"
        for name in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.node.append(helper.make_node("Neg", ["x"], [f"z{level}"]))
            graph.output.add(name=f"z{level}")
    return model


@pytest.mark.parametrize("count", [1500, slow_if(True, 30_000)])
def test_a_long_chain_runs(count):
    nodes = "\n".join(f"v{i + 1} = Add(v{i}, x)" for i in range(count))
    model = polytape_onnx.load(parse(f"{HEAD} {{ v0 = Neg(x)\n{nodes}\ny = Neg(v{count}) }}"))
    assert model(x=[1, 2])["y"].tolist() == [1 - count, 2 - 2 * count]


def test_a_shape_can_come_from_a_long_chain_of_large_constants():
    nodes = "\n".join(f"v{i + 1} = Neg(v{i})" for i in range(600))
    text = f"""g (float[6] x) => (float[a, b] y) {{
        {nodes}
        real = Gather(v600, ends)
        shape = Cast<to = 7>(real)
        y = Reshape(x, shape)
    }}"""
    proto = parse(text, v0=np.arange(2000, dtype=np.float32), ends=np.array([3, 2]))
    assert polytape_onnx.load(proto)(x=normal(6))["y"].shape == (3, 2)


def test_functions_and_branches_nest_up_to_the_limit():
    for make, inputs in ((lambda n: calling(n, "b = Next(a)"), {}), (branching, {"c": True})):
        model = pickle.loads(pickle.dumps(polytape_onnx.load(make(MAX_NESTING))))
        assert model(x=[1, 2], **inputs)["y"].tolist() == [-1, -2]
        for depth in (MAX_NESTING + 1, 2000):
            with pytest.raises(pt.UnsupportedError, match="levels of branches and functions"):
                polytape_onnx.load(make(depth))


def test_nesting_beyond_protobufs_limit_is_reported():
    assert polytape_onnx.load(branching(30).SerializeToString()).fixed_inputs == ("c",)
    with pytest.raises(ModelError, match="nested too deep"):
        polytape_onnx.load(branching(40).SerializeToString())


def test_inlining_cannot_blow_up_nodes_or_tensors():
    twice = "c = Next(a)\nb = Next(c)"
    with pytest.raises(pt.UnsupportedError, match=r"nodes.* the limit is 1,000,000"):
        polytape_onnx.load(calling(60, twice))
    model = calling(12, twice, "w = Constant<value = float[1] {0}>()\nb = Neg(a)")
    tensor = onnx.numpy_helper.from_array(np.zeros(1 << 20, np.float32))
    model.functions[-1].node[0].attribute[0].t.CopyFrom(tensor)
    with pytest.raises(ModelError, match="the calls of its functions repeat more than"):
        polytape_onnx.load(model)


def test_a_graph_attribute_of_a_function_is_unsupported():
    model = calling(1, "")
    model.graph.node[0].attribute.append(helper.make_attribute("body", onnx.GraphProto()))
    with pytest.raises(pt.UnsupportedError, match="a function with a graph"):
        polytape_onnx.load(model)


def test_a_file_too_large_for_protobuf_is_not_read(tmp_path):
    with (path := tmp_path / "m.onnx").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(ModelError, match=r"under 2 GiB.*save_as_external_data"):
        polytape_onnx.load(path)
    path.unlink()


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([HUGE, HUGE], "its data does not fit|is truncated"),
        ([0, 2**62, 2**62], "its data does not fit"),
        ([2**62] * 100_000, "axes of the tensor 'w'"),
    ],
)
@pytest.mark.parametrize("external", [False, True])
def test_a_tensor_is_no_larger_than_its_data(dims, message, external, tmp_path):
    model = parse(f"{HEAD} {{ y = Neg(x) }}")
    tensor = model.graph.initializer.add(name="w", dims=dims, data_type=TensorProto.FLOAT)
    if external:
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="weights")
    (tmp_path / "weights").write_bytes(bytes(8))
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(pt.PolytapeError, match=message):
        polytape_onnx.load(path)


@pytest.mark.parametrize(
    ("shape", "node", "message"),
    [
        ([HUGE], "s = SplitToSequence(big)\ny = SequenceLength(s)", "pieces"),
        ([1, 1, 1], f"y = LRN<size = {HUGE}>(big)", "channels in a window"),
        ([1, 1, HUGE], "y = AveragePool<kernel_shape = [2], pads = [1, 0]>(big)", "a table"),
        ([1, 1, HUGE], 'p = Concat<axis = 0>(one, one)\ny = Pad<mode = "edge">(big, p)', "a table"),
        ([1, 1, 1], "y = Resize(w, , , far)", "a table"),
        ([1, 1, 2**20], 'y = Resize<mode = "linear", antialias = 1>(big, , , one)', "terms"),
        ([HUGE], "i = Cast<to = 7>(big)\ny = GatherND(w, i)", "axes in an index"),
        ([HUGE], "i = Cast<to = 7>(big)\ny = Reshape(w, i)", "sizes or axes"),
        ([HUGE], "n = ReduceSum(big)\ny = Resize(w, , n)", "constants to compute"),
    ],
)
def test_a_huge_declared_size_is_rejected_before_any_work(shape, node, message):
    text = f"g () => (y) {{ big = ConstantOfShape(shape)\n{node} }}"
    sizes = {"shape": np.array(shape), "far": np.array([1, 1, HUGE]), "one": np.ones(3, np.int64)}
    model = polytape_onnx.load(parse(text, 19, w=normal(1, 1, 1), **sizes))
    with pytest.raises(pt.UnsupportedError, match=message):
        model.tape()


def test_the_reads_of_sequences_are_counted_over_a_whole_recording(monkeypatch):
    def inserting(count):
        nodes = "\n".join(f"s{i + 1} = local.Append(s{i}, x)" for i in range(count))
        text = f"""g (float[2] x) => (float[n] y) {{
            s0 = SequenceConstruct(x)
            {nodes}
            y = ConcatFromSequence<axis = 0>(s{count})
        }}
        <domain: "local", opset_import: ["": 18]> Append (s, x) => (t) {{
            t = SequenceInsert(s, x)
        }}"""
        return polytape_onnx.load(parse(text))

    monkeypatch.setattr("polytape_onnx._limits.MAX_SEQUENCE_ITEMS", 1000)
    for _ in range(2):
        assert inserting(30)(x=[1, 2])["y"].tolist() == [1, 2] * 31
    with pytest.raises(pt.UnsupportedError, match="items in the sequences that its nodes read"):
        inserting(32).tape()


def test_a_damaged_model_raises_only_polytape_errors():
    model, _ = one_node("Conv", 18, [normal(1, 1, 3), normal(1, 1, 2)], auto_pad="VALID")
    data = model.SerializeToString()
    refused = 0
    for offset in range(len(data)):
        for byte in (0, 0x7F, 0xFF):
            try:
                polytape_onnx.load(data[:offset] + bytes([byte]) + data[offset + 1 :]).tape()
            except pt.PolytapeError:
                refused += 1
    assert refused > len(data)
    with pytest.raises(ModelError, match="is not UTF-8"):
        polytape_onnx.load(data.replace(b"x0", b"\xff0"))
