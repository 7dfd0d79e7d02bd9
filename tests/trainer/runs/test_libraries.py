"""Each export, opened by its own library in a process that imports nothing of ours."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors import safe_open
from torch.testing import assert_close

from trainer.runs import comparison, comparison_text
from trainer.runs.weights import Weights
from trainer.store.metrics import curves
from trainer.train.state import load_into

CLASSES = ["blue", "grün", "red"]
PHOTOS = "task=image_folder task.root=photos task.image_size=32 +ema=constant ema.decay=0.7"
TINY_TIMM = "model=timm model.model_name=local-dir:published model.pretrained=true"
MEAN, STD = [0.2, 0.4, 0.6], [0.3, 0.2, 0.1]


def opened(*kinds_and_folders):
    script = Path(__file__).with_name("opening.py")
    done = subprocess.run([sys.executable, script, *kinds_and_folders], capture_output=True)
    assert not done.returncode, done.stderr.decode()
    return [torch.load(f"{folder}.pt") for folder in kinds_and_folders[1::2]]


def ours(run, name):
    """The task, whose model holds these weights."""
    weights = Weights(run, run.config())
    load_into(weights.evaluator.model.eval(), weights.read(name)[2])
    return weights.evaluator.task


@pytest.fixture
def photos(cli):
    """Smooth pictures, wide and tall, in which one colour is a little stronger."""
    draws = np.random.default_rng(0)
    for split in ("train", "val", "test"):
        for channel, name in enumerate(CLASSES):
            (folder := Path("photos", split, name)).mkdir(parents=True)
            for index in range(8):
                pixels = draws.integers(0, 200, (4, 4, 3), dtype=np.uint8)
                pixels[..., channel] += 40
                size = (97, 64) if index % 2 else (47, 74)  # transformers rounds odd margins down
                Image.fromarray(pixels).resize(size).save(folder / f"{index}.png")


@pytest.fixture
def published(cli):
    model = timm.create_model("test_resnet", num_classes=5)
    model.pretrained_cfg |= {"mean": MEAN, "std": STD, "test_crop_pct": 0.5}
    model.pretrained_cfg["input_size"] = (3, 16, 16)
    timm.models.save_for_hf(model, "published", {"label_names": list("abcde")})


def assert_scores(outputs, scores, rel=1e-5):
    logits, labels = outputs
    assert F.cross_entropy(logits, labels).item() == pytest.approx(scores["loss"], rel=rel)
    assert (logits.argmax(1) == labels).double().mean().item() == pytest.approx(scores["accuracy"])


@pytest.mark.slow
def test_classifiers_score_the_same_with_their_librarys_preprocessing(cli, photos, published):
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "num_labels": 3}
    config = transformers.ResNetConfig(**sizes)
    transformers.ResNetForImageClassification(config).save_pretrained("resnet")
    transformers.ViTImageProcessor(image_mean=MEAN, image_std=STD).save_pretrained("resnet")
    loader = "transformers.AutoModelForImageClassification.from_pretrained"
    models = {
        "timm": TINY_TIMM,
        "hub": f"model=custom model._target_={loader} +model._args_=[resnet]",
    }
    scores = []
    for name, model in models.items():
        scores.append(cli.train(f"runs/{name}", f"{PHOTOS} {model}").summary()["metrics"])
        assert f"normalised with mean {MEAN} and std {STD}" in cli.output
    Path("photos/train").rename("elsewhere")  # an export needs no data
    for name in models:
        cli(f"export runs/{name} --weights ema-0.7 -o {name}-1.0")
    both = opened("timm_model", "timm-1.0", "image_model", "hub-1.0")
    assert_scores(both[0], scores[0]["ema-0.7"]["test"])
    assert_scores(both[1], scores[1]["ema-0.7"]["test"], rel=2e-3)  # it resizes a tensor

    cli("export runs/timm -o model.safetensors")
    metadata = safe_open("model.safetensors", "pt").metadata()
    expected = {"label_names": CLASSES, "mean": MEAN, "std": STD, "input_size": [3, 32, 32]}
    assert {key: json.loads(metadata[key]) for key in expected} == expected
    assert "which exists" in cli.fails("export runs/timm -o timm-1.0")
    assert "--merge is for a PEFT model" in cli.fails("export runs/timm -o new --merge")
    assert not list(Path().glob(".*")) and not Path("new").exists()


@pytest.mark.slow
def test_the_published_resnet(cli, photos):
    model = "model=timm model.model_name=resnet18.a1_in1k model.pretrained=true train.steps=10"
    run = cli.train("run", f"{PHOTOS} {model} task.transform=randaugment task.cutmix=1")
    assert "mean [0.485, 0.456, 0.406]" in cli.output
    cli("export run --weights raw -o out")
    assert_scores(*opened("timm_model", "out"), run.summary()["metrics"]["raw"]["test"])


def test_whose_normalisation_is_used(cli, published):
    def statistics(folder, line):
        metadata = cli.train(folder, f"{line} train.steps=1").read_json("model.json")["metadata"]
        return [*metadata["mean"], *metadata["std"]]

    assert statistics("grey", TINY_TIMM) == pytest.approx([0.4, 0.2])
    assert statistics("own", f"{TINY_TIMM} task.mean=[0.5]") == [0.5, 1]
    assert statistics("scratch", "model=timm model.model_name=test_resnet") == [0, 1]
    loader = "model._target_=transformers.AutoModelForImageClassification.from_pretrained"
    config = json.loads(Path("published/config.json").read_text())
    del config["model_args"]  # transformers would pass them twice
    Path("published/config.json").write_text(json.dumps(config))
    wrapped = f"model=custom {loader} +model._args_=[published] task=dataset"
    wrapped += " task.data._target_=tests.user_code.pictures +task.data.low=0"
    assert statistics("wrapped", wrapped) == MEAN + STD
    data = "task=dataset task.data._target_=tests.user_code.pictures"
    assert statistics("plain", f"{TINY_TIMM} {data} +task.data.low=0") == MEAN + STD
    assert statistics("done", f"{TINY_TIMM} {data} +task.data.low=-1") == [0] * 3 + [1] * 3


def test_a_run_of_version_1_keeps_the_normalisation_that_it_had(cli, published):
    plain = cli.train("plain", f"{TINY_TIMM} task.mean=[0] task.image_size=8 train.steps=4")
    old = cli.train("old", f"{TINY_TIMM} task.mean=[0] task.image_size=8 train.steps=2")
    config = old.config()
    old.save_config(
        config.model_copy(update={"task": config.task | {"mean": None, "image_size": None}})
    )
    old.write_json("run.json", old.origin() | {"version": 1})
    (old.path / "model.json").unlink()
    cli("export old -o out")
    assert json.loads(Path("out/config.json").read_text())["pretrained_cfg"]["mean"] == [0]
    cli("resume old train.steps=4")
    new = cli.train("new", f"{TINY_TIMM} train.steps=4 seed=1")
    assert "task.mean=[0.4" in comparison_text.table(*comparison.compare([old, new]))
    assert old.summary()["metrics"] == plain.summary()["metrics"]


@pytest.mark.slow
def test_language_models_give_the_same_logits(cli, tiny_lm):
    shutil.copytree(tiny_lm, "lm")
    line = "task=language model.name=lm task.root=lm/chats.jsonl task.field=messages +ema=warmup"
    lora = cli.train("lora", f"{line} model=lora model.modules=[c_attn,wte] optimizer.lr=0.03")
    full = cli.train("full", line)
    assert "factors are each averaged" in cli("export lora --weights ema-0.999 -o adapter")
    cli("export lora --weights ema-0.999 -o merged --merge")
    cli("export full --weights ema-0.999 -o whole")
    found = opened("adapter", "adapter", "language_model", "merged", "language_model", "whole")
    base = transformers.AutoModelForCausalLM.from_pretrained("lm")
    for run, (tokens, logits) in zip((lora, lora, full), found, strict=True):
        assert_close(logits, ours(run, "ema-0.999").model(input_ids=tokens).logits)
        assert not logits.allclose(base(tokens).logits, atol=1e-3)
    assert not Path("merged/adapter_config.json").exists()

    cli.train("norms", f"{line} model=lora 'train.groups=[{{match: *ln_f*, frozen: false}}]'")
    assert "ln_f.weight, which is in no adapter; add --merge" in cli.fails("export norms -o out")


@pytest.mark.slow
def test_diffusers_pipeline_draws_what_we_draw(cli):
    line = "task=diffusion model=diffusers model.width=8 task.samples=8 task.sampling_steps=3"
    run = cli.train("run", f"{line} train.batch_size=8 train.eval_every=30 +ema=warmup")
    assert "num_inference_steps=3" in cli("export run --weights ema-0.999 -o out")
    task = ours(run, "ema-0.999")
    noise = torch.randn(4, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        assert_close(*opened("pipeline", "out"), (task.pictures_from(task.model, noise) + 1) / 2)
        grid = task.pictures(task.model)["samples"]
    saved = np.array(Image.open("run/ema-0.999/samples.png")).transpose(2, 0, 1)
    assert_close(torch.from_numpy(saved) / 255, grid, atol=1 / 255, rtol=0)


def test_the_best_step_of_each_of_the_weights(cli):
    line = "model=mlp optimizer.lr=0.3 train.eval_every=2 +ema=constant ema.decay=[0.5,0.9]"
    line += " train.steps=20"
    run = cli.train("run", line)
    steps = set()
    for name, curve in curves(run.rows(), "val", "loss").items():
        scores = cli.json(f"evaluate run --weights best:{name}")
        assert (scores["weights"], scores["step"]) == (name, min(curve, key=curve.get))
        assert scores["val"]["loss"] == min(curve.values())
        steps.add(scores["step"])
    assert len(steps) > 1 and len(list(run.path.glob("checkpoints/best-*"))) <= 3 * 3
    one = cli.train("one", f"{line} checkpoint.best_of_each=false checkpoint.keep=1")
    assert one.summary()["best"] == run.summary()["best"]
    assert len(list(one.path.glob("checkpoints/best-*"))) <= 2
    assert "the best of raw, ema-0.5" in cli.fails("export run --weights best:ema -o x.pt")
    assert "end -o in .safetensors or .pt" in cli.fails("export run -o folder")


@pytest.mark.parametrize("library", ["transformers", pytest.param("timm", marks=pytest.mark.slow)])
def test_an_exports_own_instructions_give_the_runs_scores(cli, photos, published, library):
    exif = Image.Exif()
    exif[0x0112] = 6
    for index, file in enumerate(files := sorted(Path("photos/test").glob("*/*"))):
        picture = Image.open(file).resize((50 + index, 41))
        if index % 3:
            picture.putalpha(Image.linear_gradient("L").resize(picture.size))
        picture.rotate(90, expand=True).save(file, exif=exif)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=5)
    transformers.ResNetForImageClassification(config).save_pretrained("resnet")
    loader = "model._target_=transformers.AutoModelForImageClassification.from_pretrained"
    hub = f"model=custom {loader} +model._args_=[resnet]"
    model = "model=timm model.model_name=test_resnet" if library == "timm" else hub
    run = cli.train("run", f"{PHOTOS} {model} train.steps=3")
    assert "README.md" in cli("export run -o out")

    code, logits = Path("out/README.md").read_text().split("```")[1].removeprefix("python"), []
    for file in files:
        shutil.copy(file, "photo.jpg")
        exec(code, names := {})
        logits.append(names["logits"])
    labels = torch.tensor([CLASSES.index(file.parent.name) for file in files])
    assert_scores((torch.cat(logits), labels), run.summary()["delivered"]["test"])
