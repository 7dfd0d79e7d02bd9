"""Stores what the installed release writes: `python -m tests.released.store FOLDER [RUN...]`.

FOLDER gets averages in pickles and in other loops' files, and tiny runs. interface.json, beside
this file, gets the interface that the docs show.
Beside each run lie the metrics that the same command gives when it trains for longer.
"""

import json
import os
import pickle
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import nn

import ema
from tests.helpers import chat, save_pictures, save_tiny_encoder, save_tiny_lm
from tests.released import interface, loops

STEPS, LONGER = 8, 16
COMMON = (
    "train.eval_every=4 train.log_every=4 train.device=cpu checkpoint.keep=1 ema.snapshot_every=4"
)
LANGUAGE = "task=language model.name=lm task.root=lm/text.txt task.block=8 task.eval_blocks=2"
RUNS = {
    "classification": "+ema=optimizer_state model.width=1 ema.decay=[0.3,0.9] ema.every=3",
    "diffusion": (
        "+ema=posthoc task=diffusion model.width=2 model.depth=1 task.samples=64 "
        "task.sampling_steps=1 train.batch_size=8 task.components=4"
    ),
    "ppo": (
        "+ema=rollout task=ppo model.width=4 task.envs=2 task.horizon=12 task.epochs=2 "
        "task.episodes=1 train.batch_size=8"
    ),
    "language": f"+ema=warmup {LANGUAGE}",
    "lora": f"+ema=parameter_list {LANGUAGE} model=lora model.rank=1",
    "chats": (
        "+ema=warmup task=language model=lora model.rank=1 model.name=lm task.root=lm/chats.jsonl "
        "task.field=messages task.eval_blocks=2 train.patience=9"
    ),
    "weights": (
        "+ema=warmup task=language model.name=lm task.root=weights.jsonl task.field=messages"
    ),
    "lora_auto": f"+ema=auto {LANGUAGE} model=lora model.rank=1",
    "text": "+ema=warmup task=text model=lora model.name=encoder task.root=encoder/reviews.csv",
    "gan": (
        "+ema=optimizer_state task=gan model.width=2 task.latent=2 task.samples=64 "
        "task.components=4 train.batch_size=8 phases.discriminator.steps=2"
    ),
    "auto": "+ema=auto model.width=1",
    "schedule_free": "+ema=warmup model.width=1 optimizer=schedule_free ema.recompute_batches=2",
    "photos": "+ema=warmup task=image_folder task.root=pictures task.image_size=6 model.width=1",
    "points": "+ema=warmup task=regression task.data._target_=own_data.points model.width=2",
    "published": (
        "+ema=warmup model=custom model._target_=own_data.from_pretrained "
        "'train.groups=[{match: *.bias, weight_decay: 0}, {match: 1.*, frozen: true}]'"
    ),
    "documents": f"+ema=warmup {LANGUAGE} task.root=documents.jsonl",
    "own_code": (
        "+ema=constant imports=[own_code] task._target_=own_code.Noted ema.strategy=no_biases "
        "model.width=1"
    ),
}


def store_run(name, folder):
    def train(steps, destination):
        line = f"{COMMON} {RUNS[name]} train.steps={steps} hydra.run.dir={destination}"
        subprocess.run(
            [sys.executable, "-m", "trainer", *shlex.split(line)], cwd=folder, check=True
        )

    if "language" in RUNS[name] and not (folder / "lm").exists():
        save_tiny_lm(folder / "lm", width=4, layers=1)
    if name == "photos":
        save_pictures(folder / "pictures", 6)
    if name == "documents":
        lines = (json.dumps({"text": f"{n} and two is {n + 2}."}) for n in range(60))
        (folder / "documents.jsonl").write_text("\n".join(lines) + "\n")
    if name == "weights":
        (folder / "weights.jsonl").write_text("".join(map(_weighted_chat, range(30))))
    if name == "text":
        save_tiny_encoder(folder / "encoder", width=4)
    train(STEPS, name)
    with tempfile.TemporaryDirectory() as longer:
        train(LONGER, longer)
        shutil.copy(Path(longer, "metrics.jsonl"), folder / f"{name}-longer.jsonl")
    # Leave out what only takes room, and this machine's folders.
    for unneeded in ("report.png", "posthoc.png", ".lock"):
        (folder / name / unneeded).unlink(missing_ok=True)
    origin = folder / name / "run.json"
    origin.write_text(json.dumps(json.loads(origin.read_text()) | {"folders": ["."]}, indent=2))


def _weighted_chat(n):
    """Runs of format 3 read neither its system prompt nor its weight, and joined its parts."""
    messages = chat(
        [{"type": "text", "text": text} for text in (str(n), "+1")], "0", "no", f"{n + 1}"
    )
    messages[1]["weight"] = 0
    return json.dumps({"system": "add", "messages": messages}) + "\n"


def quarter(n):
    return 0.25


class Tagged(ema.ParameterListEMA):
    """A user's subclass, with an attribute of its own."""

    def __init__(self, model, tag):
        super().__init__(model, 0.5)
        self.tag = tag


def _in_the_model(model, optimizer):
    model.average = ema.StateDictEMA(model, 0.5)
    return model.average


def _loaded(model, optimizer):
    average = ema.StateDictEMA(model, 0.5, buffers="copy")
    state = average.state_dict()
    state["copied"]["1.running_mean"] += 1
    average.load_state_dict(state)
    return average


AVERAGES = {
    "state_dict": lambda m, o: ema.StateDictEMA(m, [ema.Warmup(0.9), ema.Power(0.1)], every=2),
    "tree": lambda m, o: ema.StateDictEMA({"layers": list(m.parameters())}, {"own": quarter}),
    "parameter_list": lambda m, o: ema.ParameterListEMA(m, 0.5, exclude="*.bias", device="cpu"),
    "list": lambda m, o: ema.ParameterListEMA(m.parameters(), 0.5, dtype=torch.float64),
    "named": lambda m, o: ema.ParameterListEMA(m.named_parameters(), 0.5, start=1),
    "optimizer_state": lambda m, o: ema.OptimizerEMA(o, m, 0.5),
    "optimizer_alone": lambda m, o: ema.OptimizerEMA(o, decay=0.5),
    "rollout": lambda m, o: ema.RolloutEMA(m, [1, 0.5], sync_every=4),
    "subclass": lambda m, o: Tagged(m, tag="mine"),
    "in_the_model": _in_the_model,
    "loaded": _loaded,
    "stored": lambda m, o: ema.StateDictEMA(m, 0.5),
    "applied": lambda m, o: ema.ParameterListEMA(m, [0.5, 0.75]),
    "recorder": lambda m, o: ema.posthoc.Recorder(m, "snapshots", snapshot_every=2),
}


def go_on(model, optimizer, average, steps):
    """Steps that give the same weights on any machine."""
    for _ in range(steps):
        for tensor in model.state_dict().values():
            tensor.add_(1)
        optimizer.step()
        average.update()


def store_pickles(path):
    stored = {}
    for name, make in AVERAGES.items():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
        model[2].weight = model[0].weight
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        average = make(model, optimizer)
        go_on(model, optimizer, average, steps=0 if name == "loaded" else 3)
        if name == "stored":
            average.store()
            average.copy_to()
        with average.applied("ema-0.75") if name == "applied" else nullcontext():
            stored[name] = {"pickle": pickle.dumps((model, optimizer, average))}
        if name == "applied":  # the pickled model holds the average
            average.copy_to(name="ema-0.75")
        if name == "stored":
            average.restore()
        stored[name]["state"] = average.state_dict()
        go_on(model, optimizer, average, steps=2)
        stored[name]["later"] = average.state_dict()
    torch.save(stored, path)


if __name__ == "__main__":
    from tests.released import store  # so that pickles name this module, and not __main__

    target = Path(sys.argv[1]).resolve()
    (target / "runs").mkdir(parents=True, exist_ok=True)
    pinned = json.dumps(interface.describe(), indent=1) + "\n"
    Path(__file__).with_name("interface.json").write_text(pinned)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        store.store_pickles(target / "pickles.pt")
        loops.store(target)
    for run in sys.argv[2:] or RUNS:
        store_run(run, target / "runs")
