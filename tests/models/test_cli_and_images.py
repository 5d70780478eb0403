import io
import json

import numpy as np
import pytest
from PIL import Image

import polytape as pt
import polytape_models as models
from tests.models.folders import weights_of, write_tokenizer
from tests.support import close, python

PIXELS = np.random.default_rng(0).integers(256, size=(45, 70, 3), dtype=np.uint8)


def polytape(*arguments):
    return python("-m", "polytape", *arguments, env={"HF_HUB_OFFLINE": "1"})


def test_generate_writes_the_text_and_reports_its_rate(folder, reference):
    path = write_tokenizer(folder("llama3"), chat_template="[{{ messages[0].content }}]")
    generator = models.Generator(models.load(path, dtype="bfloat16", quantize="fp8"))
    tokens = list(generator.generate([*b"[hi]"], 9, temperature=2, top_k=50, top_p=0.9, seed=4))
    options = "--chat --max-tokens 9 --temperature 2 --top-k 50 --top-p 0.9 --seed 4"
    command = "generate", path, "hi", *options.split(), "--dtype", "bfloat16", "--quantize", "fp8"
    report, done = json.loads(polytape(*command, "--json").stdout), polytape(*command)
    assert (report["tokens"], report["ended"]) == (tokens, "max-tokens")
    assert report["text"] == models.Tokenizer(path).decode(tokens)
    assert done.stdout.splitlines() == report["text"].splitlines()
    assert done.stderr.startswith("9 tokens on reference, ") and "tokens/s" in done.stderr


def test_generate_reports_a_full_or_exceeded_context(folder):
    path = write_tokenizer(folder("llama"))
    assert "the context of 64 is full" in polytape("generate", path, "a" * 64, "--seed", 0).stderr
    done = polytape("generate", path, "a" * 65)
    message = "ShapeError: a prompt of 65 tokens exceeds this model's context of 64\n"
    assert (done.returncode, done.stdout, done.stderr) == (1, "", message)


def test_classify_lists_the_likeliest_classes(folder, reference, tmp_path):
    path = folder("basic")
    (path / "preprocessor_config.json").write_text('{"size": {"shortest_edge": 32}}')
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    done = polytape("classify", tmp_path / "a.png", "--model", path, "--top", 3, "--json")
    found = json.loads(done.stdout)["classes"]
    halves = (0.5,) * 3  # The defaults of transformers.
    prepare = models.Preprocessing(
        size=32, floor=True, interpolation="bicubic", mean=halves, std=halves
    )
    probabilities = pt.nn.functional.softmax(models.load(path)(prepare(PIXELS)[None])[0]).numpy()
    assert [x["label"] for x in found] == [f"class {n}" for n in np.argsort(-probabilities)[:3]]
    close([x["probability"] for x in found], np.sort(probabilities)[:-4:-1])


@pytest.mark.parametrize("classes", [1, 7])
def test_independent_classes_get_a_sigmoid(classes, folder, reference):
    weights = weights_of("basic")
    weights |= {
        key: x[:classes] / 1000 for key, x in weights.items() if key.startswith("classifier")
    }
    settings = (
        {"id2label": {"0": "cat"}}
        if classes == 1
        else {"problem_type": "multi_label_classification"}
    )
    model = models.load(folder("basic", weights, **settings))
    logits = model(model.config.preprocessing(PIXELS)[None])[0].numpy()
    found = models.Classifier(model)(PIXELS, top=7)
    close([x.probability for x in found], 1 / (1 + np.exp(np.sort(-logits))))


def test_processor_config_takes_precedence_and_large_images_are_not_cropped(folder, reference):
    (path := folder("basic")).joinpath("preprocessor_config.json").write_text('{"size": 32}')
    (path / "processor_config.json").write_text('{"image_processor": {"size": 400, "resample": 2}}')
    scaled = np.asarray(Image.fromarray(PIXELS).resize((400, 400), Image.Resampling.BILINEAR))
    close(models.load(path).config.preprocessing(PIXELS), scaled.transpose(2, 0, 1) / 127.5 - 1)
    (path / "processor_config.json").write_text('{"image_processor": {"do_center_crop": true}}')
    with pytest.raises(models.ModelError, match="do_center_crop"):
        models.load(path)


def test_a_timm_model_gets_imagenets_labels(reference, tmp_path):
    network = pt.nn.utils.skip_init(models.ResNet, models.ResNetConfig())
    zeros = {key: np.zeros(x.shape, np.float16) for key, x in network.state_dict().items()}
    zeros["fc.bias"][1] = 9
    pt.save_safetensors(tmp_path / "model.safetensors", zeros)
    settings = {"architecture": "resnet18", "pretrained_cfg": {"input_size": [3, 32, 32]}}
    settings["model_args"] = {"in_chans": 3, "num_classes": 1000, "global_pool": "avg"}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    classify = models.Classifier(model := models.load(tmp_path))
    assert classify(PIXELS, top=1)[0][:2] == (1, "goldfish, Carassius auratus")
    model.fc = pt.nn.Linear(512, 2)
    assert {x.label for x in classify(PIXELS)} == {"0", "1"}
    older = {"architecture": "resnet18", "input_size": [3, 40, 40], "labels": ["x"] * 1000}
    (tmp_path / "config.json").write_text(json.dumps(older))
    config = models.load(tmp_path).config
    assert (config.preprocessing.size, config.labels[0]) == (40, "x")


@pytest.mark.parametrize(("floor", "left"), [(False, 10), (True, 9)])
def test_an_image_is_resized_and_center_cropped(floor, left):
    prepare = models.Preprocessing(size=19, crop=0.75, floor=floor, mean=(0, 0.5, 1), std=(1, 2, 4))
    scaled = np.asarray(Image.fromarray(PIXELS).resize((38, 25), Image.Resampling.BILINEAR))
    expected = (scaled[3:22, left : left + 19] / 255 - prepare.mean) / prepare.std
    close(prepare(PIXELS), expected.transpose(2, 0, 1), 1.01 / 255)


def test_exif_orientation_and_16_bit_depth_are_applied(tmp_path):
    prepare, gray, exif = models.Preprocessing(size=20), PIXELS[..., 0], Image.Exif()
    exif[0x0112] = 3
    Image.fromarray(gray[::-1, ::-1].astype(np.uint16) * 257).save(tmp_path / "a.png", exif=exif)
    close(prepare(tmp_path / "a.png"), prepare(gray), 0)
    deep = b"P5 70 45 65535 " + (gray.astype(np.uint16) * 257).astype(">u2").tobytes()
    close(prepare(io.BytesIO(deep)), prepare(gray), 0)


@pytest.mark.parametrize("kept", [0, 200])
def test_a_damaged_image_raises_with_its_name(kept, tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.png")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(pt.ArgumentError, match=r"a\.png is damaged, or is not an image"):
        models.Preprocessing()(path)
