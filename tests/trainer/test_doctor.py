"""The doctor's checks are the device tests: they run on each device that this machine has."""

import pytest
import torch

from ema.engine import offload, plan, swap
from trainer import doctor

PRESENT = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("device", "name"),
    [
        pytest.param(kind, name, marks=pytest.mark.skipif(not present, reason=f"needs {kind}"))
        for kind, present in PRESENT.items()
        for name in doctor.checks(torch.device(kind))
        if "speed" not in name
    ],
)
def test_on_an_accelerator(device, name):
    assert doctor.checks(torch.device(device, 0))[name]()


@pytest.mark.slow
def test_the_command_prints_a_table_and_leaves_nothing_behind(cli, tmp_path):
    output = cli("doctor --device cpu")
    assert torch.__version__ in output and output.count(" ok ") == len(doctor.checks(CPU))
    assert not list(tmp_path.iterdir())


def test_a_failed_check_does_not_hide_the_others(cli, monkeypatch):
    def slow():
        raise doctor.Slow("2 times")

    found = {"first": lambda: 1 / 0, "second": slow, "third": lambda: "fine"}
    monkeypatch.setattr(doctor, "checks", lambda _: found)
    assert "1 of 3 checks failed" in cli.fails("doctor")
    rows = [line.split()[:3] for line in cli.output.splitlines()[-3:]]
    assert rows == [
        ["first", "FAILED", "ZeroDivisionError:"], ["second", "slow", "2"], ["third", "ok", "fine"]
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("device", "message"), [("gpu", "use cpu, mps"), ("cuda:99", "no cuda:99")]
)
def test_a_wrong_device(cli, device, message):
    assert message in cli.fails(f"doctor --device {device}")


def test_its_checks_notice_faults(monkeypatch):
    checks, run = doctor.checks(CPU), plan.Plan.run
    monkeypatch.setattr(offload, "suits", lambda *_: True)
    assert checks["offload"]()
    monkeypatch.setattr(swap.Swap, "_restore", lambda _: None)
    monkeypatch.setattr(plan.Plan, "_round_at_random", lambda *_: None)
    monkeypatch.setattr(plan.Plan, "run", lambda p, rates, s: run(p, [r * 1.001 for r in rates], s))
    for name in ("swap", "bf16 averages", "rollout"):
        with pytest.raises(doctor.Failed):
            checks[name]()
