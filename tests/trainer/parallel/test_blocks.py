"""Which modules are sharded and recomputed as one, and that recomputing changes nothing."""

import pytest
import timm
import torch
from torch import nn

from tasks.models import language, vision
from tests.cli import assert_same_run
from tests.helpers import assert_same
from tests.trainer.parallel.shardable import Routed
from trainer.errors import UserError
from trainer.parallel import activations, blocks


def names(model, globs=None):
    found = blocks.find(model, globs)
    return [name for name, module in model.named_modules() if module in found]


def holder(**modules):
    return nn.ModuleDict(modules)


def test_the_outermost_blocks():
    layers = nn.ModuleList(Routed(4) for _ in range(2))
    assert names(holder(layers=layers)) == ["layers.0", "layers.1"]
    assert names(holder(pairs=nn.ModuleList([layers]))) == ["pairs.0.0", "pairs.0.1"]
    assert names(holder(experts=layers[0].choices)) == []
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2)
    assert names(nn.Sequential(nn.Linear(4, 4), encoder)) == ["1.layers.0", "1.layers.1"]
    with torch.device("meta"):
        assert names(vision.mlp(64, 10, width=1024, depth=3)) == ["3", "5"]
        wide = [
            nn.Sequential(nn.ReLU(inplace=n > 1), nn.Linear(64, 8**n * 64 * 64)) for n in range(3)
        ]
        assert names(nn.Sequential(*wide), None) == ["1", "2.1"]
        assert names(timm.create_model("vit_small_patch16_224")) == [
            f"blocks.{n}" for n in range(12)
        ]


def test_globs():
    model = holder(layers=nn.ModuleList(Routed(4) for _ in range(2)), head=nn.Linear(4, 4))
    assert names(model, ["layers.*", "head"]) == ["layers.0", "layers.1", "head"]
    assert names(model, []) == []
    with pytest.raises(UserError, match=r"'layers', which matches no module .* mean layers\.\*"):
        names(model, ["layers"])


def test_a_hugging_face_model_declares_its_blocks(tiny_lm):
    model = language.lora(str(tiny_lm))
    assert names(model) == [f"base_model.model.transformer.h.{n}" for n in range(2)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        linear = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.layers = nn.Sequential(linear, nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh())

    def forward(self, x):
        return self.layers(x)


def test_recomputing_keeps_less_and_changes_no_bit():
    def trained(recompute):
        torch.manual_seed(0)
        model, kept = nn.Sequential(Block(), Block()), []
        if recompute:
            activations.checkpoint_blocks(model, None)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            loss = model(torch.randn(64, 8)).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return [model.state_dict(), [p.grad for p in model.parameters()]], len(kept)

    (plain, kept), (recomputed, fewer) = trained(False), trained(True)
    assert_same(recomputed, plain)
    assert fewer < kept / 4


@pytest.mark.parametrize(
    "line",
    [
        "task=diffusion task.samples=16 task.sampling_steps=1 model.width=8 +ema=warmup",
        "task=semi_supervised +ema=teacher train.blocks=[0,1]",
        "task=language model=lora model.name={0} task.root={0}/text.txt task.eval_blocks=3",
    ],
)
def test_a_run_that_recomputes_is_the_same(cli, tiny_lm, line):
    line = f"{line.format(tiny_lm)} train.steps=4 train.batch_size=8"
    recomputing = cli.train("recomputing", f"{line} train.activation_checkpointing=true")
    assert_same_run(cli.train("plain", line), recomputing)


def test_torch_is_shown_the_tensors_whose_device_has_the_dropout(monkeypatch):
    shown = []
    monkeypatch.setattr(activations, "checkpoint", lambda _, *tensors, **__: shown.extend(tensors))
    activations.checkpoint_blocks(model := nn.Sequential(Block(), Block()), None)
    model[0](x=(x := torch.ones(2, 8)))
    assert len(shown) == 1 and shown[0] is x


def test_a_model_without_blocks_is_refused(cli):
    assert "name them in train.blocks" in cli.fails("train.activation_checkpointing=true")
