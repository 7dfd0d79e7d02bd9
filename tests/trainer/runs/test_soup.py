"""Soups: of any files by a command's score, and of our own runs by their validation."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ema
from tests.cli import SHORT
from tests.helpers import assert_same
from tests.trainer.runs.test_average import SCORE, score, weight
from trainer.runs.weights import Weights
from trainer.store.run import Run

NETS = """
from torch import nn

def build(act="ReLU", dropout=0.0):
    hidden = nn.Linear(64, 16), getattr(nn, act)(), nn.Dropout(dropout)
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(16, 10))
"""


@pytest.fixture
def files(cli):
    for name, value in {"a": 9, "b": 1, "c": -4, "d": -2}.items():
        ema.files.save_tensors(Path(f"{name}.safetensors"), weight(value), {})
    Path("score.py").write_text(SCORE)


@pytest.mark.parametrize(
    ("options", "expected", "said"),
    [
        (score("loss {0}", 0) + " --greedy", -0.5, "the soup of 1 + 2 to"),
        (score("loss {0}", 4.9) + " --greedy", 5, "the soup of 1 + 2 to"),
        (score("accuracy {0}", 0) + " --greedy", 9, "No soup is better than the best ingredient"),
        (score("loss {0}", 1.1) + " --greedy", 1, "Wrote b.safetensors"),
        (score("loss {0}", 20), 9, "Wrote a.safetensors"),
    ],
)
def test_a_soup_by_a_commands_score(cli, files, options, expected, said):
    output = cli(f"average '*.safetensors' {options} -o x/out.safetensors")
    torch.testing.assert_close(load_file("x/out.safetensors"), weight(expected))
    assert said in output and output.count("<- selected") == 1


def selected(run):
    return Weights(run, run.config()).read(None)[2]


@pytest.fixture
def sweep(cli):
    cli(f"-m {SHORT} +ema=warmup optimizer.lr=0.003,0.004,0.3 hydra.sweep.dir=sweep")
    return Run.find(Path("sweep"))


def test_a_sweeps_soup(cli, sweep):
    output = cli("average sweep -o mean.safetensors")
    soup, states = load_file("mean.safetensors"), list(map(selected, sweep))
    assert soup.keys() == states[0].keys()
    mean = {name: sum(state[name].double() for state in states) / 3 for name in soup}
    for name, _ in Weights(sweep[0], sweep[0].config()).new_model().named_parameters():
        torch.testing.assert_close(soup[name], mean[name].float())
    statistics = next(name for name in soup if name.endswith("running_var"))
    assert not torch.allclose(soup[statistics], mean[statistics].float(), rtol=0.01)
    loss = cli.json(f"evaluate {sweep[0]} --weights mean.safetensors")["val"]["loss"]
    best = min(cli.json(f"evaluate {run}")["val"]["loss"] for run in sweep)
    assert f"val loss is {loss:.6g}, and that of its best ingredient is {best:.6g}" in output

    output = cli(f"average {sweep[2]} {sweep[0]} {sweep[1]} --greedy -o greedy.pt")
    greedy = cli.json(f"evaluate {sweep[0]} --weights greedy.pt")["val"]["loss"]
    assert greedy <= best and "test loss" in output

    cli(f"average {sweep[1]} {sweep[0]} --coefficients 1 0 --weights raw -o one.safetensors")
    raw = Weights(sweep[1], sweep[1].config()).read("raw")[2]
    assert_same(
        *(
            {k: v for k, v in s.items() if "weight" in k}
            for s in (load_file("one.safetensors"), raw)
        )
    )
    assert "is for the checkpoints of one run" in cli.fails("average sweep --last 2 -o out.pt")
    assert not list(Path().glob(".*"))


def test_runs_that_do_not_go_together(cli):
    cli.train("a", "train.steps=2")
    cli.train("seed", "train.steps=2 seed=1")
    assert "share no starting point" in cli("average a seed -o out.pt")
    cli.train("wide", "train.steps=2 model.width=8")
    assert re.search("shape .* in a, but .* in wide", cli.fails("average a wide -o no.pt"))
    cli.train("other", "train.steps=2 train.metric=accuracy")
    assert "differ in their task, data or metric" in cli.fails("average a other -o no.pt")
    Path("seed/summary.json").write_text(json.dumps({"status": "failed", "error": "it diverged"}))
    assert "fewer than two" in cli.fails("average a seed -o no.pt")
    assert "seed is left out" in cli.output and not Path("no.pt").exists()


def test_models_may_differ_only_in_what_leaves_the_score_alone(cli):
    Path("nets.py").write_text(NETS)
    for name, own in {"a": "", "dropout": "+model.dropout=0.5", "tanh": "+model.act=Tanh"}.items():
        cli.train(name, f"train.steps=2 ~model +model._target_=nets.build {own}")
    cli("average a dropout -o out.pt")
    assert "a and tanh differ in model.act, so" in cli.fails("average a tanh -o no.pt")


@pytest.mark.slow
def test_a_soup_of_adapters_of_other_ranks_and_scales(cli, tiny_lm):
    import peft

    def effects(folder):
        layers = peft.AutoPeftModelForCausalLM.from_pretrained(folder).named_modules()
        return {n: m.get_delta_weight("default") for n, m in layers if hasattr(m, "lora_A")}

    language = f"task=language model.name={tiny_lm} task.root={tiny_lm}/text.txt task.eval_blocks=2"
    for name, own in {"a": "model.rank=2", "b": "model.rank=3 model.alpha=5 seed=1"}.items():
        cli.train(name, f"{language} model=lora train.steps=3 optimizer.lr=0.05 {own}")
        cli(f"export {name} -o {name}-adapter")
    output = cli("average a b -o soup")
    first, second = effects("a-adapter"), effects("b-adapter")
    for name, effect in effects("soup").items():
        mean = (first[name] + second[name]) / 2
        assert (effect - mean).norm() < 0.01 * mean.norm()
    cli(
        f"average {' '.join(str(max(Path(run).glob('checkpoints/step-*'))) for run in 'ab')} -o raw"
    )
    for run in "ab":
        cli(f"export {run} --weights raw -o {run}-raw")
    first, second = effects("a-raw"), effects("b-raw")
    for name, effect in effects("raw").items():
        assert (2 * effect - first[name] - second[name]).norm() < 0.02 * effect.norm()
    cli("average a b -o soup.safetensors")
    for weights in ("soup", "soup.safetensors"):
        loss = cli.json(f"evaluate a --weights {weights}")["val"]["loss"]
        assert float(re.search(r"The soup's .* is ([\d.]+),", output)[1]) == pytest.approx(
            loss, 1e-4
        )
