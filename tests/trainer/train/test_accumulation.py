"""A step is one batch, however it is cut. SGD's weights tell the gradients."""

import json
from pathlib import Path

import pytest
from torch.testing import assert_close

from tests.cli import SHORT, finish, start, state
from tests.helpers import save_tiny_lm
from trainer.store.run import Run

STEPS = "train.steps=3 train.log_every=1 optimizer=sgd train.clip=null"
CHATS = f"{STEPS} task=language model.name=lm task.root=lm/chats.jsonl optimizer.lr=0.1"
OWN = (
    f"{STEPS} task=dataset task._target_=tests.user_code.Weighted '~task.data' "
    "model=custom model._target_=tests.user_code.Summing"
)
UNLABELLED = (
    f"{STEPS} task=dataset task.data._target_=tests.user_code.partly_labelled "
    "model=custom model._target_=tests.user_code.Summing"
)


@pytest.fixture(autouse=True)
def _without_dropout(cli):
    config = save_tiny_lm(Path("lm")) / "config.json"
    rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    config.write_text(json.dumps(json.loads(config.read_text()) | rates))


def assert_same_steps(first, second):
    assert_close(state(first)["model"], state(second)["model"], atol=1e-6, rtol=1e-4)
    for ours, theirs in zip(first.rows(), second.rows(), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("line", [CHATS, OWN, UNLABELLED], ids=["chats", "own", "unlabelled"])
def test_accumulated_batches_give_the_gradient_of_one(cli, line):
    whole = cli.train("whole", f"{line} train.batch_size=8")
    assert_same_steps(whole, cli.train("cut", f"{line} train.batch_size=1 train.accumulate=8"))


@pytest.mark.slow
def test_the_same_on_two_ranks(cli):
    whole = cli.train("whole", f"{CHATS} train.batch_size=8")
    line = f"{CHATS} train.batch_size=2 train.accumulate=4 train.parallel=ddp,fsdp"
    finish(start(f"-m {SHORT} {line} hydra.sweep.dir=cut", ranks=2))
    ddp, fsdp = Run.find(Path("cut"))
    assert_same_steps(whole, ddp)
    assert_same_steps(whole, fsdp)
