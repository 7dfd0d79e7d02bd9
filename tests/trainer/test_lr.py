import math

import pytest
import torch

from trainer import lr


def test_cosine_learning_rate():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2)
    factor = lr.cosine(optimizer, steps=110, warmup=10, final=0.1).lr_lambdas[0]
    expected = [0.1, 1, 0.1 + 0.9 * math.cos(math.pi / 8) ** 2, 0.1, 0.1]
    assert [factor(step) for step in (0, 9, 35, 110, 500)] == pytest.approx(expected)


def test_wsd_rises_stays_and_falls():
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], lr=2.0), []
    schedule = lr.wsd(optimizer, steps=10, warmup=2, decay_share=0.4, final=0.2)
    for _ in range(12):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx([1, 2, 2, 2, 2, 2, 2, 1.6, 1.2, 0.8, 0.4, 0.4])


WSD = (
    "~lr_schedule.warmup lr_schedule._target_=transformers.get_wsd_schedule "
    "+lr_schedule.num_warmup_steps=1 +lr_schedule.num_decay_steps=2"
)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("lr_schedule=wsd", "add lr_schedule.steps=6"),
        (f"{WSD} +lr_schedule.num_training_steps=6", "add lr_schedule.num_training_steps=6"),
        (f"{WSD} +lr_schedule.num_stable_steps=3", "a learning rate of 0 by step 6"),
    ],
)
def test_a_schedule_that_has_ended_is_not_run_for_longer(cli, schedule, message):
    cli.train("run", f"model=mlp {schedule} train.steps=6")
    assert message in cli.fails("resume run train.steps=12")
