"""Steps of each task with an active average, against the same steps written out in plain torch."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close

from tasks import Context, randomness
from tasks.gan import GAN, mlps
from tasks.models.denoisers import ResidualMLP
from tasks.models.vision import cnn
from tasks.semi_supervised import SemiSupervised
from tests.cli import state
from tests.helpers import assert_same

CPU = torch.device("cpu")
REWARD = (
    "task=reward model.width=8 task.samples=16 task.sampling_steps=1 train.batch_size=8 "
    "task.rollout=16"
)


def as_the_trainer_starts(task, build, batch_size):
    """The run's first weights and its batches, with the random state of its first step."""
    randomness.seed_all(0)
    model = build()
    task.setup(model, Context(CPU, seed=0, batch_size=batch_size))
    randomness.seed_all(randomness.derive(0, "training", 0))
    return model, task.batches()


@torch.no_grad()
def blend(average, model, decay):
    for mean, new in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        mean.copy_(decay * mean + (1 - decay) * new if mean.is_floating_point() else new)


def step(optimizer, loss, clip=None):
    loss.backward()
    if clip:
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
    optimizer.step()
    optimizer.zero_grad()


def assert_run_holds(run, model, average):
    saved = state(run)
    assert_close(saved["model"], model.state_dict())
    (ours,) = saved["ema"]["averages"].values()
    floats = {k: v for k, v in average.state_dict().items() if v.is_floating_point()}
    assert_close(ours, floats)


@pytest.mark.parametrize("strategy", ["optimizer_state", "state_dict"])
def test_gan_steps(cli, strategy):
    line = "task=gan task.samples=16 train.steps=2 train.log_every=1 train.accumulate=2"
    line += " phases.discriminator.steps=2 phases.discriminator.optimizer.lr=0.004"
    line += " phases.discriminator.clip=0.1 phases.generator.lr_schedule.warmup=2"
    run = cli.train("run", f"{line} +ema=constant ema.decay=0.8 ema.strategy={strategy}")

    model, batches = as_the_trainer_starts(GAN(samples=16), lambda: mlps((1, 8, 8), 32), 64)
    generator, critic = model.generator, model.discriminator
    average, adam = copy.deepcopy(generator), {"betas": (0.5, 0.999)}
    for_critic = torch.optim.Adam(critic.parameters(), 0.004, **adam)
    for_generator = torch.optim.Adam(generator.parameters(), **adam)

    def judged(pictures, real):
        logits = critic(pictures)
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, real))

    def fakes():
        return generator(torch.randn(64, 32))

    for rate in (0.0005, 0.001):
        for _ in range(2):
            halves = [judged(next(batches), 1) + judged(fakes().detach(), 0) for _ in range(2)]
            step(for_critic, sum(halves) / 2, clip=0.1)
        next(batches), next(batches)
        for_generator.param_groups[0]["lr"] = rate
        step(for_generator, loss := sum(judged(fakes(), 1) for _ in range(2)) / 2)
        for_critic.zero_grad()
        blend(average, generator, 0.8)
    assert_run_holds(run, model, average)
    row = [row for row in run.rows() if row["split"] == "train"][-1]
    assert row["generator/loss"] == pytest.approx(loss.item()) and row["discriminator/lr"] == 0.004

    assert "the generator of ema-0.8" in cli("export run --weights ema-0.8 -o out.safetensors")
    assert_close(load_file("out.safetensors"), average.state_dict())
    scores = cli.json("evaluate run --weights out.safetensors")
    assert scores["test"] == run.summary()["metrics"]["ema-0.8"]["test"]


def test_teacher_steps(cli):
    line = "task=semi_supervised task.augment=false task.confidence=0.11 task.ramp=4 optimizer=sgd"
    run = cli.train("run", f"{line} train.steps=3 train.log_every=3 +ema=constant ema.decay=0.5")

    task = SemiSupervised(data="digits")
    student, batches = as_the_trainer_starts(task, lambda: cnn((1, 8, 8), 10), 64)
    teacher = copy.deepcopy(student).eval()  # so with the averaged BatchNorm statistics
    optimizer = torch.optim.SGD(student.parameters(), 0.05, momentum=0.9)
    assert task.splits["train"].tensors[1].bincount().tolist() == [5] * 10
    shares = []
    for number in (1, 2, 3):
        few, labels = next(batches)
        loss = F.cross_entropy(student(few + 0.15 * torch.randn(64, 1, 8, 8)), labels)
        pictures = task.pool.tensors[0][torch.randint(1077, (64,))] / 255
        certainty, answers = teacher(pictures).softmax(1).max(1)
        logits, sure = student(pictures + 0.3 * torch.randn(64, 1, 8, 8)), certainty >= 0.11
        taught = F.cross_entropy(logits[sure], answers[sure], reduction="sum") / 64
        step(optimizer, loss + number / 4 * taught)
        blend(teacher, student, 0.5)
        shares.append(sure.float().mean().item())
    assert_run_holds(run, student, teacher)
    assert run.rows()[0]["confident"] == pytest.approx(sum(shares) / 3) and sum(shares) > 0


def test_the_other_labels_are_never_read(cli):
    line = "task=semi_supervised +ema=teacher task.confidence=0.1 train.steps=10"
    spoilt = cli.train("spoilt", f"{line} task._target_=tests.user_code.Mislabelled")
    assert_same(state(spoilt)["model"], state(cli.train("run", line))["model"])


def test_the_teacher_is_scored_again_with_recomputed_statistics(cli):
    line = "task=semi_supervised +ema=teacher ema.buffers=recompute ema.recompute_batches=2"
    run = cli.train("run", f"{line} train.steps=10 task.transform=randaugment")
    scores = cli.json("evaluate run --weights ema-0.99")
    assert scores["val"] == run.summary()["metrics"]["ema-0.99"]["val"]


def test_reward_steps(cli):
    first = cli.train(
        "first", "task=diffusion model.width=8 task.samples=16 +ema=warmup train.batch_size=8"
    )
    line = f"{REWARD} train.init_from=first train.steps=4 task.beta=0.5 optimizer=sgd"
    line += (
        " task.reward._target_=tests.user_code.brightness +ema=rollout_linear ema.schedule.steps=2"
    )
    run = cli.train("run", line)
    assert f"Starting from {first.summary()['selected']} at step 30 of first" in cli.output

    cli("export first -o first.safetensors")
    model = ResidualMLP((1, 8, 8), width=8)
    model.load_state_dict(load_file("first.safetensors"))
    old, reference = copy.deepcopy(model), copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    randomness.seed_all(randomness.derive(0, "training", 0))

    def paper(network, x, t):
        """There t is the share of noise, and the velocity points to the noise."""
        return -network(x, 1 - t.flatten())

    for decay in (0.25, 0.5):
        with torch.no_grad():
            noise = torch.randn(16, 1, 8, 8)
            halfway = noise + old(noise, torch.zeros(16)) / 2
            rollout = (noise + old(halfway, torch.full((16,), 0.5))).clamp(-1, 1)
        rewards = ((rollout + 1) / 2).mean((1, 2, 3))
        advantages = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-4)
        for x0, advantage in zip(rollout.split(8), advantages.split(8), strict=True):
            t = 1 - torch.rand(8).view(-1, 1, 1, 1)
            xt = (1 - t) * x0 + t * torch.randn_like(x0)
            v, v_old = paper(model, xt, t), paper(old, xt, t).detach()
            r, costs = advantage.clamp(-5, 5) / 10 + 0.5, []
            for implicit in (0.5 * v + 0.5 * v_old, 1.5 * v_old - 0.5 * v):
                e = xt - t * implicit - x0
                costs.append((e**2 / e.abs().mean((1, 2, 3), True).detach()).mean((1, 2, 3)))
            loss = 5 * ((r * costs[0] + (1 - r) * costs[1]) / 0.5).mean()
            step(optimizer, loss + 0.1 * F.mse_loss(v, paper(reference, xt, t).detach()), clip=1)
        blend(old, model, decay)
    assert_run_holds(run, model, old)
    assert state(run)["ema"]["step"] == 2

    cli.train(
        "other", f"{REWARD} +ema=rollout train.init_from=first task.image_size=8 train.steps=1"
    )
    assert "first was trained with task.image_size=None, and this run has 8" in cli.output
    message = cli.fails(f"{REWARD} model.width=4 +ema=rollout train.init_from=first")
    assert "do not fit this model" in message and "width=8" in message


@pytest.mark.parametrize(
    ("reward", "part"),
    [
        ("task.reward.label=12", "the reward is the class 12"),
        ("task.reward._target_=tests.user_code.Critic", None),
        ("task.reward._target_=torch.nn.Flatten", "give one score for each"),
    ],
)
def test_kinds_of_reward(cli, reward, part):
    line = f"{REWARD} +ema=rollout model._target_=tests.user_code.from_pretrained {reward}"
    if part:
        assert part in cli.fails(line)
    else:
        assert 0 < cli.train("run", line).summary()["metrics"]["raw"]["val"]["reward"] < 1


def results(cli, line, metric):
    cli(f"-m {line} seed=0 train.device=cpu hydra.sweep.dir=sweep")
    (summary,) = Path("sweep").glob("*/summary.json")
    return [
        splits["test"][metric] for splits in json.loads(summary.read_text())["metrics"].values()
    ]


@pytest.mark.slow
def test_the_gans_average_beats_its_raw_generator(cli):
    raw, average = results(cli, "task=gan +ema=optimizer_state train.eval_every=6000", "frechet")
    assert average < min(raw, 1.8)


@pytest.mark.slow
def test_the_teacher_learns_from_fifty_labels(cli):
    assert results(cli, "task=semi_supervised +ema=teacher", "accuracy")[1] > 0.93


@pytest.mark.slow
def test_the_reward_rises(cli):
    cli("task=diffusion +ema=warmup train.steps=4000 train.eval_every=4000 hydra.run.dir=first")
    assert (
        min(results(cli, "task=reward +ema=rollout_linear train.init_from=first", "reward")) > 0.95
    )
