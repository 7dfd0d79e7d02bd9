"""Which builders can do without values, and that the others are refused."""

from functools import partial

import pytest
import torch
from torch import nn

from tasks.models import denoisers, diffusers, language, vision
from tests.helpers import save_tiny_encoder
from tests.trainer.parallel import shardable
from trainer.errors import UserError
from trainer.parallel import meta


def build_empty(builder):
    return meta.build_empty(builder, meta.layout_of(builder()))


def assert_builds_on_meta(builder, *arguments, **options):
    assert meta.is_declared(builder)
    model = build_empty(partial(builder, *arguments, **options))
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize(
    ("builder", "arguments"),
    [
        (vision.mlp, (64, 10)),
        (vision.cnn, ((1, 8, 8), 10)),
        (denoisers.ResidualMLP, ((1, 8, 8),)),
        (denoisers.UNet, (1,)),
        (diffusers.unet, ((1, 8, 8), 8)),
        (shardable.Tied, ()),
    ],
)
def test_a_declared_builder_builds_on_meta(builder, arguments):
    assert_builds_on_meta(builder, *arguments)


def test_hugging_face_models_build_on_meta(tiny_lm, tmp_path):
    encoder = str(save_tiny_encoder(tmp_path))
    assert_builds_on_meta(language.causal_lm, str(tiny_lm))
    assert_builds_on_meta(language.lora, str(tiny_lm), "bfloat16")
    assert_builds_on_meta(language.encoder, encoder, ["no", "yes"])
    assert_builds_on_meta(language.lora, encoder, label_names=["no", "yes"])


def test_a_subclass_does_not_inherit_the_declaration():
    assert meta.is_declared(shardable.Experts) and not meta.is_declared(shardable.Normed)


def keeping(make):
    def build():
        model = nn.Linear(2, 2)
        model.kept = [make(model)]
        return model

    return build


@pytest.mark.parametrize(
    ("builder", "cause"),
    [
        (keeping(lambda _: torch.eye(2).mm), "neither a parameter nor a buffer"),
        (keeping(lambda _: nn.Parameter(torch.ones(2))), "neither a parameter nor a buffer"),
        (keeping(lambda model: model.weight.data), "neither a parameter nor a buffer"),
        (keeping(lambda model: model.weight.T), "references to its weights|neither"),
        (shardable.Asking, "it fails there"),
        (shardable.Drawing, "random numbers on the CPU"),
        (shardable.Recurrent, "references to its weights"),
        (lambda: nn.Linear(2, 2, bias=torch.empty(0).is_meta), "other parameters"),
    ],
)
def test_a_wrong_declaration_is_refused(builder, cause):
    with pytest.raises(UserError, match=f"({cause}).*; set train.build_on_meta=false"):
        build_empty(builder)
