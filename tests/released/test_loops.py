"""Averages that a release stored inside another library's state come back."""

import pytest
import torch
from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

from ema.integrations.lightning import EMACallback
from tests.cli import ROOT
from tests.ema.integrations.test_lightning import Testable, lightning_trainer, loader
from tests.helpers import assert_same
from tests.released.loops import optimizer_with_averages

releases = pytest.mark.parametrize(
    "file", sorted(ROOT.glob("tests/fixtures/*/loops.pt")), ids=lambda file: file.parent.name
)


@releases
def test_a_distributed_optimizer_state(file):
    stored = torch.load(file)
    model, optimizer, average = optimizer_with_averages()
    set_optimizer_state_dict(model, optimizer, stored["optimizer"])
    assert_same(average.state_dict(), stored["average"])


@releases
@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint_is_tested_with_its_selected_average(file, tmp_path):
    trainer = lightning_trainer(tmp_path, EMACallback())
    checkpoint = file.with_name("lightning.ckpt")
    (scores,) = trainer.test(Testable(), loader(21), checkpoint, verbose=False)
    assert scores["loss"] == pytest.approx(torch.load(file)["lightning_loss"], rel=1e-5)
