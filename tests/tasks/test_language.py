import math

import pytest

from tests.cli import state
from trainer.store.metrics import curves


def test_lora_averages_hold_only_the_adapters(cli, tiny_lm):
    run = cli.train(
        "run",
        f"task=language model=lora model.name={tiny_lm} task.root={tiny_lm}/text.txt "
        "+ema=parameter_list optimizer.lr=0.02",
    )
    names = state(run)["ema"]["averages"]["ema-0.999"]
    assert names and all("lora_" in name for name in names)
    losses, final = (
        curves(run.rows(), "val", "loss")["ema-0.999"],
        run.summary()["metrics"]["ema-0.999"]["val"],
    )
    assert losses[30] < losses[10] and final["perplexity"] == pytest.approx(math.exp(final["loss"]))
