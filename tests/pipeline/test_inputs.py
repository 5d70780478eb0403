"""Input data in different memory layouts and container types."""

import json

import numpy as np
import pytest

from polytape_pipeline import MediaStream, Pipeline, Queue, StageBuilder, load_network
from tests.pipeline import support
from tests.pipeline.support import MEMORY_LAYOUTS, as_lists, run
from tests.support import normal

# The last is large enough to go through pinned memory.
ARRAYS = [np.array(3, np.float32), np.int32([[1, 2, 3], [4, 5, 6]]), normal(130, 140)]


def negating():
    builder = StageBuilder("s").apply(lambda x: -x, outputs="device")
    builder.cpu(lambda x: -x, inputs="input", outputs="host")
    return builder.output("device").output("host").output("input").build()


def check(result, array):
    for name, expected in {"device": -array, "host": -array, "input": array}.items():
        np.testing.assert_array_equal(result[name].numpy(), expected, name, strict=True)


@pytest.mark.parametrize("form", MEMORY_LAYOUTS.values(), ids=MEMORY_LAYOUTS)
def test_inputs_and_frames_in_any_memory_layout(engine, form):
    with Pipeline("p", [negating()]) as pipeline:
        streams = [pipeline.add_stream(MediaStream(str(x), copy=x)) for x in (True, False)]
        results = pipeline.results()
        pipeline.start()
        for array in ARRAYS:
            check(pipeline.run_once(form(array)), array)
            pipeline.set_input("input", form(array))
            check(pipeline.run_once(), array)
            for stream in streams:
                stream.push(form(array), time=np.array(0.5))
                check(result := next(results), array)
                assert result.time == 0.5


@pytest.mark.parametrize("form", MEMORY_LAYOUTS.values(), ids=MEMORY_LAYOUTS)
def test_stacked_frames_results_and_parameters_in_any_memory_layout(reference, form):
    builder = StageBuilder("s").parameter("by", form(np.float32([1, 2, 3])))
    builder.cpu(lambda x: form(np.array(x))).apply(lambda x, by: x * by)
    builder.op("addScalar", form(np.array(1.0))).split(["a", "b"], sizes=form(np.int32([1, 1])))
    queue = Queue("batched", batch_size=2, max_age=60, stack=True)
    with Pipeline("p", [builder.build()], queue=queue) as pipeline:
        stream, results = pipeline.add_stream(MediaStream("a")), pipeline.results()
        pipeline.start()
        for row in ARRAYS[1]:
            stream.push(form(row))
        assert as_lists(next(results)) == {"a": [[2, 5, 10]], "b": [[5, 11, 19]]}


def test_big_endian_audio_and_lists_of_arrays(reference):
    samples = np.array([16384, -32768], ">i2")
    with Pipeline("p") as pipeline:
        stream, results = pipeline.add_stream(MediaStream("a", "audio")), pipeline.results()
        pipeline.start()
        stream.push(samples)
        assert as_lists(next(results)) == {"output": [0.5, -1]}
    found = run(StageBuilder("s").cpu(np.copy), [samples]).numpy()
    assert found.dtype.isnative and found.tolist() == [[16384, -32768]]


def test_paths_with_spaces_and_accents(tmp_path):
    (folder := tmp_path / "mes réseaux").mkdir()
    (folder / "à lire.txt").write_bytes("é".encode())
    asset = {"name": "a", "source": {"type": "file", "path": "à lire.txt"}}
    document = support.network(support.pipeline(id="音"), assets=[asset])
    load_network(document).save(str(file := folder / "un réseau.json"))
    assert json.loads(file.read_bytes())["pipelines"][0]["id"] == "音"
    for path in (file, str(file)):
        with (assets := load_network(path).assets).load("a"):
            assert assets.text("a") == "é"
