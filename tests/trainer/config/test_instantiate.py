"""Targets are built as Hydra builds them, with the task's facts."""

from collections.abc import Callable
from typing import Optional

import hydra
import pytest
import torch
from omegaconf import DictConfig
from torch import nn

from ema.schedules import by_name
from trainer.config.instantiate import instantiate, locate
from trainer.errors import UserError

SEEN = {"_target_": f"{__name__}.seen"}
PAIR = {"_target_": "builtins.complex", "_args_": [1, 2]}


def seen(*arguments, **options):
    return arguments, options


def typed(
    activation: Callable[[], nn.Module] = nn.ReLU,
    width: int = 1,
    depth: Optional[int] = None,  # noqa: UP045
    heads: None | int = None,  # noqa: RUF036
    later: "bool" = True,
    rate: float = 0.1,
    bias: bool = True,
    masks: list[bool] = (),
    shape=None,
):
    return locals()


TYPED = {"_target_": f"{__name__}.typed"}


@pytest.mark.parametrize(
    "settings",
    [
        {"inner": PAIR, "list": [PAIR, {"a": PAIR}], "_args_": [PAIR, 2]},
        {"inner": {"_target_": "not.installed"}, "_args_": [PAIR], "_recursive_": False},
        {"inner": SEEN | {"_recursive_": False, "deeper": PAIR}},
        *({"inner": {"a": [1]}, "_convert_": mode} for mode in ("none", "partial", "object")),
    ],
)
def test_it_builds_what_hydra_builds(settings):
    ours = instantiate("model", SEEN | settings)
    theirs = hydra.utils.instantiate({"_convert_": "all"} | SEEN | settings)
    assert ours == theirs
    assert isinstance(ours[1]["inner"], DictConfig) == (settings.get("_convert_") == "none")


def test_partials_and_positional_arguments():
    waiting = SEEN | {"_partial_": True, "_args_": [1], "a": 2}
    assert instantiate("model", SEEN | {"inner": waiting})[1]["inner"](3) == ((1, 3), {"a": 2})
    assert instantiate("optimizer", waiting, 3) == ((1, 3), {"a": 2})
    assert instantiate("optimizer", SEEN | {"_args_": [1]}, 3) == ((3, 1), {})
    assert list(by_name(instantiate("ema.schedule", waiting))) == ["ema-partial"]
    assert instantiate("model", {"_target_": f"{__name__}:seen"}) == ((), {})


@pytest.mark.parametrize("text", ["${name}", r"a\${b} \\${c}", "cost: $5 {x}", "${"])
def test_text_stays_text(text):
    built = instantiate("task", SEEN | {"_args_": [text], "a": text, "b": [{"c": text}]})
    assert built == ((text,), {"a": text, "b": [{"c": text}]})


def test_facts_fill_what_is_left_out_or_auto():
    facts = {"shape": (1, 2), "width": 5, "depth": 6, "unasked": 7}
    built = instantiate("model", TYPED | {"width": 3, "depth": "auto"}, facts=facts)
    assert (built["shape"], built["width"], built["depth"]) == ((1, 2), 3, 6)
    assert instantiate("model", TYPED | {"_args_": [None, 2]}, facts=facts)["width"] == 2
    assert instantiate("model", SEEN | {"width": "auto"}, facts=facts) == ((), {"width": 5})


def test_values_take_their_declared_types_at_any_depth():
    activation = {"_target_": "torch.nn.Tanh", "_partial_": True}
    counts = dict.fromkeys(("width", "depth", "heads"), 1e3)
    inner = TYPED | counts | {"later": 0, "activation": activation, "masks": [True]}
    built = instantiate("model", SEEN | {"inner": inner})[1]["inner"]
    assert [repr(built[name]) for name in counts] == ["1000"] * 3
    assert isinstance(built["activation"](), nn.Tanh) and built["masks"] == [True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": 2.5}, "model.inner.width is 2.5; use a whole number"),
        ({"rate": "0,1"}, "model.inner.rate is '0,1'; use a number"),
        ({"bias": "no"}, "model.inner.bias is 'no'; use true or false"),
        ({"widht": 1}, "did you mean model.inner.width"),
        ({"shape": {"_target_": "builtins.int", "_args_": ["x"]}}, "model: invalid literal"),
        ({"shape": {"_target_": "math.pi"}}, "callable"),
        ({"shape": {"_target_": "builtins.eval", "_args_": ["1"]}}, "builtins.eval"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(UserError, match=message):
        instantiate("model", SEEN | {"inner": TYPED | settings})


@pytest.mark.parametrize(
    "path", ["torchvision.models.alexnet.AlexNet", "torchvision.models.alexnet:AlexNet"]
)
def test_a_module_that_a_function_hides(path):
    with torch.device("meta"):
        built = instantiate("model", SEEN | {"inner": {"_target_": path, "num_classes": 2}})
    assert built[1]["inner"].classifier[-1].out_features == 2


def test_the_function_that_hides_it_gets_the_facts():
    function = {"_target_": "torchvision.models.alexnet", "num_classes": "auto"}
    assert locate("model", function["_target_"]).__name__ == "alexnet"
    with torch.device("meta"):
        built = instantiate("model", function, facts={"num_classes": 3})
    assert built.classifier[-1].out_features == 3
