"""Reading what a `--score` command prints."""

import math
import shlex
from pathlib import Path

import pytest

from trainer.errors import UserError
from trainer.runs.score_command import ScoreCommand


def read(printed, direction=None, metric=None):
    command = ScoreCommand(f"printf '%s\\n%.0s' {shlex.quote(printed)} {{}}", direction, metric)
    return command(Path("candidate")), command.direction


@pytest.mark.parametrize(
    ("printed", "metric", "expected"),
    [
        ("step 5 of 9\nloss: 0.25", None, (0.25, "min")),
        ("Validation perplexity = 1.5e2\r\n", None, (150, "min")),
        ("top-1 acc 91.5%", None, (91.5, "max")),
        ("Acc@1 76.1", None, (76.1, "max")),
        ("eval/mean_reward: -3", None, (-3, "max")),
        ("loss tensor(0.5000, device='cuda:0', grad_fn=<MeanBackward0>)", None, (0.5, "min")),
        ('{"accuracy": 0.9, "model": "a"}', None, (0.9, "max")),
        ("{'eval_loss': np.float64(0.3), 'epoch': 2.0}", "eval_loss", (0.3, "min")),
        (
            '{\n  "val": {\n    "loss": 2,\n    "accuracy": 0.5\n  }\n}',
            "val.accuracy",
            (0.5, "max"),
        ),
        ("loss=0.3, accuracy=0.9\nEvaluated 500 samples", "accuracy", (0.9, "max")),
        ("loss: 9\nloss: 0.3 time: 12\ndone", "loss", (0.3, "min")),
        ("The loss on the test set is 0.3 (so far).", None, (0.3, "min")),
        ("Test set: Average loss: 0.3", None, (0.3, "min")),
        ("[eval] \x1b[32mloss\x1b[0m=0.3", None, (0.3, "min")),
        (" * Acc 91.2", None, (91.2, "max")),
        ("91.2% accuracy", None, (91.2, "max")),
        ("batch 2 loss 0.9\n12:30:01 INFO Test: loss=1.5 (500 samples)", "loss", (1.5, "min")),
        ("│ test_acc │ 0.9 │\n│ test_loss │ 0.3 │\n└──┘", "test_acc", (0.9, "max")),
        ("loss: 0.1\nloss: 0.9 +/- 0.01", "loss", (0.9, "min")),
        ("* Acc@1 10.0 Acc@5 90", "Acc@1", (10, "max")),
        ("val loss: 0.3\ntest loss: 0.4", "val loss", (0.3, "min")),
        ("train loss: 0.1\nLoss: 0.3", "loss", (0.3, "min")),
        ("test loss: 0.9\ntest loss: 0.3", "loss", (0.3, "min")),
        ("batch acc 0.5\nloss 0.3 acc 0.9", "acc", (0.9, "max")),
        ("batch acc 0.5\nn=500 acc=0.9", "acc", (0.9, "max")),
        ("Val: loss=0.2\nTrain: loss=0.8", "Val: loss", (0.2, "min")),
        ("Val: loss=0.2\nTrain: loss=0.8\nloss=0.2", "loss", (0.2, "min")),
        ("[eval] loss=0.9\n[eval] loss=0.2", "loss", (0.2, "min")),
        ("error %: 12\nloss: 0.3", "error", (12, "min")),
        ("loss: inf", None, (math.inf, "min")),
    ],
)
def test_a_score_whose_name_tells_the_direction(printed, metric, expected):
    assert read(printed, metric=metric) == expected


@pytest.mark.parametrize(
    "printed",
    ["2.1", "tensor(2.1)", "neg_loss: 2.1", "error reduction: 2.1", '{"f1": 2.1}', "loss: 3\n2.1"],
)
def test_any_other_needs_the_direction(printed):
    with pytest.raises(UserError, match="--direction min or max"):
        read(printed)
    assert read(printed, "max") == (2.1, "max")


def test_a_block_of_figures_asks_for_one_of_them_and_not_for_a_direction():
    with pytest.raises(UserError, match="eval_loss, eval_steps_per_second; choose one"):
        read("  eval_loss = 0.3\n  eval_steps_per_second = 12.5")


@pytest.mark.parametrize(
    ("printed", "metric", "message"),
    [
        ("0.91\nEvaluated 500 samples", None, "make it print one number"),
        ("loss 0,31", None, "make it print one number"),
        ("perplexity: 4,500.0", "perplexity", "as a plain number"),
        ("Accuracy: 1000/10000 (10%)", "Accuracy", "as a plain number"),
        ("loss: 0.1\nloss: 0,9", "loss", "as a plain number"),
        ("loss: 1.35x", None, "make it print one number"),
        ("", None, "to stdout, not to stderr"),
        ("Val loss: 0.2 | Train loss: 0.8", "loss", "Val loss, Train loss; choose one"),
        ("Val: loss=0.2 | Train: loss=0.8", "loss", "more than once"),
        ("accuracy = 0.9\nsteps_per_second = 12.5", None, "choose one with --metric"),
        ("eval_f1 = 0.9\neval_runtime = 12.5", None, "eval_f1, eval_runtime; choose one"),
        ("accuracy: 0.9\n" + "class 3: 0.8\n" * 20 + "time: 3", None, "choose one with --metric"),
        ("val loss: 0.3\ntest loss: 0.4", "loss", "val loss, test loss; choose one"),
        ("loss: 0.3\ntest loss: 0.4", "loss", "loss, test loss; choose one.* print it last"),
        ("accuracy: 0.7\ntop5 accuracy: 0.99", "accuracy", "accuracy, top5 accuracy; choose one"),
        ("acc: 0.7\nclass 0 acc: 0.5\nclass 1 acc: 0.9", "acc", "acc, class 0 acc, class 1 acc;"),
        ("│ val/loss │ 0.3 │\n│ test/loss │ 0.4 │", "loss", "val/loss, test/loss; choose one"),
        ("Val: loss=0.2\nTrain: loss=0.8", "loss", "Val: loss, Train: loss; choose one"),
        ("[val] loss=1 acc=0.7\n[train] loss=1 acc=0.9", "acc", r"\[val] acc, \[train] acc;"),
        ("Test set: Mean loss: 2\nTrain set: Mean loss: 1", "Mean loss", "Test set: Mean loss, "),
        ("wer: 3.1\ntest wer: 20 percent", "wer", "wer, test wer; choose one"),
        ('{"loss": 0.3}\ntrain loss: 0.1', "loss", "loss, train loss; choose one"),
        ("accuracy: 0.9\nloss: 0.3", None, "accuracy, loss; choose one with --metric"),
        ("Loss 0.80 (0.20)", "Loss", "as a plain number"),
        ("model-7b", None, "make it print one number"),
        ("loss 0.3, accuracy 0.9", None, "loss, accuracy; choose one with --metric"),
        ('{"loss": 0.3, "n": 500}', None, "loss, n; choose one with --metric"),
        ('{"loss": 0.3}', "accuracy", "no such figure; use one of loss"),
    ],
)
def test_what_is_no_score(printed, metric, message):
    with pytest.raises(UserError, match=message):
        read(printed, "max", metric)
