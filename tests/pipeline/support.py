"""Helpers shared by the pipeline tests."""

import cProfile
import threading
import tracemalloc
from contextlib import contextmanager

import numpy as np

from polytape_pipeline import MediaStream, Pipeline, StageBuilder, load_network

X = np.float32([1, 2, 3, 4])
TIMEOUT = 60
# Functions that return the same values in another memory layout.
MEMORY_LAYOUTS = {
    "fortran": lambda x: np.array(x, order="F"),
    "strided": lambda x: np.stack([x, 0 * x], -1)[..., 0],
    "reversed": lambda x: np.flip(np.array(np.flip(x))),
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "list": lambda x: x.tolist(),
}


def run(builder, inputs=X, **options):
    with Pipeline("test", [builder.build()], **options) as pipeline:
        return pipeline.run_once(inputs)


def as_lists(result):
    return {name: result.numpy(name).tolist() for name in result}


def numbers(results):
    return [result.numpy().item() for result in results]


def outcomes(results):
    """Return each result as a number, or the error that was raised in its place."""
    found = []
    while True:
        try:
            found.append(next(results).numpy().item())
        except StopIteration:
            return found
        except Exception as error:
            found.append(error)


def record_events(pipeline, kinds="*"):
    events = []
    pipeline.on(kinds, events.append)
    return events


def add_streams(pipeline, *ids, **options):
    return [pipeline.add_stream(MediaStream(id, **options)) for id in ids]


@contextmanager
def memory_limit(limit=8 << 20):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def count_calls(function):
    """Count Python calls, as a measure of work that is the same on every machine."""
    (profile := cProfile.Profile()).runcall(function)
    return sum(entry.callcount for entry in profile.getstats())


class Gate:
    """A CPU step that blocks frames until it is opened."""

    def __init__(self):
        self.entered, self.opened = threading.Event(), threading.Event()

    def __call__(self, x):
        self.entered.set()
        assert self.opened.wait(TIMEOUT)
        return x

    def stage(self, **options):
        return StageBuilder("gate").cpu(self, **options).build()

    def hold(self, stream, frame=0):
        stream.push(frame)
        assert self.entered.wait(TIMEOUT)


def op(name, *arguments, kind="tensor_op", **more):
    return {"op_kind": kind, "operation": name, "arguments": {"args": list(arguments)}, **more}


def expression(text, **more):
    return {"op_kind": "expression_cpu", "named_arguments": {"output": text}, **more}


def shader(source, **more):
    keys = {"input_keys": ["input"], "output_keys": ["output"]}
    return {"op_kind": "shader", "wgsl": source, **keys, **more}


def stage(id, *operations, **more):
    return {"stage_id": id, "stage_kind": "DynamicStage", "operations": list(operations), **more}


def port(name, type="flexible_input", **more):
    return {"name": name, "port_type": type, **more}


def output(name, **shape):
    return port(name, "dynamic_output", **({"shape_expr": shape} if shape else {}))


def pipeline(*stages, id="p", connections=(), **more):
    return {"id": id, "stages": list(stages), "connections": list(connections), **more}


def connection(source, target, **more):
    return {"from_stage": source, "to_stage": target, **more}


def link(source, target, output="output", input="input", **more):
    ends = {"from_pipeline": source, "from_output": output, "to_pipeline": target}
    return {**ends, "to_input": input, **more}


def network(*pipelines, **more):
    return {"schema_version": 1, "pipelines": list(pipelines), **more}


def run_json(*stages, inputs=X, **more):
    with load_network(network(pipeline(*stages, **more))) as loaded:
        return loaded.pipelines["p"].run_once(inputs)
