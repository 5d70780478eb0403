"""Runs the guide's MiniLM example on a local cluster, and compares it with a single process."""

import re

from tests.support import ROOT, python

ON_OPENCL = {"POLYTAPE_DEVICE": "opencl"}
SENTENCES = """
import itertools, pathlib
who = "A child, The old dog, My neighbour, A violinist, Nobody, The new manager, Zoë, A robot"
does = "paints, repairs, dreams of, photographs, sells, forgets, admires, weighs, loses, finds"
what = "a boat, the red bicycle, an encyclopaedia, three umbrellas, the harbour's lights"
when = ".| every morning.| although it has been raining for weeks.| in 1987!| again?"
parts = itertools.product(*(x.split(", ") for x in (who, does, what)), when.split("|"))
sentences = [f"{a} {b} {c}{d}" for a, b, c, d in parts]
pathlib.Path("sentences.txt").write_text("\\n".join(sentences))
"""
AFTER_THE_GUIDE = """
    from huggingface_hub import close_session
    from tests.distributed.on_ray import check_loopback_only, with_killed_worker, map_column

    by_text = {row["text"]: row["embedding"] for row in rows}
    assert len(rows) == len(by_text) == len(sentences) == 2000
    whole = ray.data.from_items([{"id": i, "text": x} for i, x in enumerate(sentences)])
    worker_class = with_killed_worker(predictor(tape), ".")
    broken = map_column(whole.map_batches(tokenize), worker_class, ROWS, "embedding")
    close_session()  # The download's connection may be kept alive, and is not Ray's.
    check_loopback_only()

    ids = tokenize({"text": sentences[:100]})["ids"]
    mask = (ids != 0).astype(np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
    items = [{"id": i} | {name: x[i] for name, x in inputs.items()} for i in range(100)]
    data = ray.data.from_items(items)
    states = map_column(data, predictor(model, batch_size=ROWS), ROWS, "last_hidden_state")

import onnxruntime

model, embed = polytape_onnx.load(hf_hub_download(NAME, "onnx/model.onnx")), pt.jit(embed)
alone, runtime = [], onnxruntime.InferenceSession(hf_hub_download(NAME, "onnx/model.onnx"))
for start in range(0, 2000, 100):
    ids = tokenize({"text": sentences[start : start + 100]})["ids"]
    alone.append(embed(ids)["embedding"].numpy())
alone = np.concatenate(alone)
errors = [abs(found - alone).max() for found in (np.stack([by_text[x] for x in sentences]), broken)]
print("errors", *errors, abs(states - runtime.run(None, inputs)[0]).max())
"""


def test_the_downloaded_minilm_embeds_as_one_process_though_a_worker_is_killed(
    engines, tmp_path, record_property
):
    engines("opencl")
    (guide,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "ray.md").read_text(), re.DOTALL)
    done = python("-c", SENTENCES + guide + AFTER_THE_GUIDE, cwd=tmp_path, path=ROOT, env=ON_OPENCL)
    assert done.returncode == 0, done.stderr
    *embeddings, states = map(float, re.search(r"^errors (.*)", done.stdout, re.M)[1].split())
    record_property("errors", (*embeddings, states))
    assert max(embeddings) <= 1e-6 and states <= 1e-4
    assert (tmp_path / "killed").exists()
    assert len(set((tmp_path / "started").read_text().split())) == 3
