"""What the trainer gives to tasks: phases, a teacher and a reference, and what it says of them."""

import json
import re
from pathlib import Path

import pytest
import torch

from tasks import Needs
from tasks.classification import Classification
from tasks.models.language import lora
from tasks.models.vision import cnn
from tests.cli import ROOT, SHORT, finish, start, state
from tests.helpers import assert_same
from trainer.errors import UserError
from trainer.store.metrics import curves
from trainer.store.run import Run
from trainer.train import needs

OWN = "task._target_=tests.user_code"
GAN = "task=gan model.width=8 task.samples=16 train.batch_size=8"


def test_the_reference_stays_at_step_0_with_its_statistics(cli):
    run = cli.train("run", f"{OWN}.Anchored +ema=teacher train.steps=10")
    cli("resume run train.steps=20")
    torch.manual_seed(0)
    first = cnn((1, 8, 8), 10).eval()(torch.ones(1, 1, 8, 8)).sum().item()
    seen = [row["reference"] for row in run.rows() if row["split"] == "val"]
    assert seen == [pytest.approx(first)] * 4
    metrics = run.summary()["metrics"]
    assert metrics["raw"]["val"]["teacher"] == pytest.approx(metrics["ema-0.99"]["val"]["own"])
    assert cli.json("evaluate run --weights raw")["val"] == metrics["raw"]["val"]


def test_a_reference_shares_a_frozen_base(tiny_lm):
    model, tokens = lora(str(tiny_lm)).eval(), torch.arange(5)[None]
    reference, before = needs.frozen_copy(model), model(tokens).logits
    (copied,) = reference.state_dict()["averages"].values()
    assert copied and all("lora_" in name for name in copied)
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data += 1
    assert_same(reference.view()(tokens).logits, before.detach())
    assert (
        reference.view().get_input_embeddings().weight.data_ptr()
        == model.get_input_embeddings().weight.data_ptr()
    )


@pytest.mark.parametrize("asked", [{"phases": ("a", "b")}, {"averaged_part": "a"}])
def test_a_task_that_needs_a_whole_model_is_refused_under_fsdp(asked):
    task = Classification("digits")
    task.needs = Needs(**asked)
    needs.check(task, "ddp", has_averages=True, starts_trained=True)
    with pytest.raises(UserError, match=r"with train.parallel=fsdp; use train.parallel=ddp"):
        needs.check(task, "fsdp", has_averages=True, starts_trained=True)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["semi_supervised", "reward"])
def test_teachers_and_references_under_fsdp_train_as_under_ddp(cli, task):
    line = f"{SHORT} task={task} train.steps=8 train.eval_every=4"
    if task == "reward":
        small = "task.samples=16 task.sampling_steps=2 model.width=32 'train.blocks=[blocks.*]'"
        start_run = cli.train("flow", f"task=diffusion {small} train.steps=4")
        line += f" {small} +ema=rollout_linear train.init_from={start_run} task.rollout=16"
    else:
        line += " +ema=teacher model=mlp task.confidence=0 task.ramp=0 'train.blocks=[\"1\"]'"
    finish(start(f"-m {line} train.parallel=ddp,fsdp hydra.sweep.dir=both", ranks=2))
    ddp, fsdp = Run.find(Path("both"))
    for ours, theirs in zip(fsdp.rows(), ddp.rows(), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)
    finish(start(f"{line} train.steps=4 train.parallel=fsdp hydra.run.dir=stopped", ranks=2))
    finish(start("resume stopped train.steps=8", ranks=2))
    assert_same(*(state(run)["ema"] for run in (Run(Path("stopped")), fsdp)))


def test_a_teacher_that_was_not_asked_for_says_how_to_ask(cli):
    with pytest.raises(RuntimeError, match=r"needs = tasks.Needs\(teacher=True\)"):
        cli.train("run", f"{OWN}.Forgetful +ema=teacher")


def test_acting_without_an_acting_average_warns_once(cli):
    line = "task=ppo task.envs=2 task.horizon=8 task.epochs=1 task.episodes=1 train.batch_size=8"
    for preset, count in (("warmup", 1), ("rollout", 0)):
        run = cli.train(preset, f"{line} +ema={preset} train.steps=10")
        assert cli.output.count("no average acts") == count
        assert run.summary()["active"] == (None if count else "ema-0.9")


def test_an_attribute_called_needs_must_be_one(cli):
    assert "Curriculum.needs is no tasks.Needs" in cli.fails(f"{OWN}.Curriculum")


def test_the_examples_in_the_docs(cli):
    page = (ROOT / "docs/active-averages.md").read_text().partition("## Your own task")[2]
    Path("from_the_docs.py").write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)))
    commands = re.findall(r"(?s)```bash\npython -m trainer (.*?)```", page)
    assert len(commands) == 2
    for number, command in enumerate(commands):
        run = cli.train(
            f"run{number}", command.replace("\\\n", "").replace("my_code", "from_the_docs")
        )
        losses = curves(run.rows(), "val", "loss")["raw"]
        assert losses[30] < losses[10]
        assert cli.json(f"evaluate {run} --weights raw")["val"]["loss"] == losses[30]


def test_a_teacher_with_live_statistics_is_pointed_out(cli):
    cli.train("run", "task=semi_supervised +ema=parameter_list train.steps=1")
    assert "the teacher has the live BatchNorm statistics" in cli.output


def test_an_active_average_is_marked_everywhere(cli):
    line = "task=semi_supervised model=mlp +ema=teacher ema.decay=[0.5,0.9] ema.snapshot_every=5"
    line += " train.steps=10"
    run = cli.train("run", line)
    assert "Training reads ema-0.5" in cli.output and run.summary()["active"] == "ema-0.5"
    assert "another decay for one needs a new run" in cli("compare run --json out.json")
    rows = json.loads(Path("out.json").read_text())
    assert [row["weights"] for row in rows if row["active"]] == ["ema-0.5"]
    assert "Training read ema-0.5" in cli("posthoc run --decay 0.9")
    alone = cli.train("alone", line.replace("[0.5,0.9]", "0.5"))
    assert_same(state(alone)["model"], state(run)["model"])

    for preset in ("teacher", "rollout"):  # a task that asks for neither
        cli.train(preset, f"model=mlp +ema={preset} train.steps=2")
        assert "Training read" not in cli.output + cli(f"compare {preset}")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_phase_that_is_not_finite_is_skipped_alone(cli, precision):
    line = f"{GAN} {OWN}.Stumbling +ema=optimizer_state train.steps=6 train.precision={precision}"
    run = cli.train("run", line)
    saved = state(run)
    for phase in saved["phases"].values():
        assert {float(slots["step"]) for slots in phase["optimizer"]["state"].values()} == {6}
    assert saved["ema"]["step"] == 6 and run.summary()["skipped"] >= 2
    assert all(value.isfinite().all() for value in saved["model"].values())


def test_groups_and_other_optimizers_in_phases(cli):
    cli.draws_report = True  # with a baseline, a loss for each phase, and a single evaluation
    other = "phases.generator.optimizer._target_=torch.optim.RMSprop"
    groups = "'train.groups=[{match: generator.0.*, frozen: true}, {match: *.bias, lr: 0.5}]'"
    run = cli.train(
        "run", f"{GAN} {other} {groups} +ema=posthoc lr_schedule=plateau train.steps=10"
    )
    generator, critic = (
        state(run)["phases"][n]["optimizer"] for n in ("generator", "discriminator")
    )
    assert [(len(g["params"]), g["lr"]) for g in generator["param_groups"]] == [(2, 0.01), (2, 0.5)]
    assert [(len(g["params"]), g["lr"]) for g in critic["param_groups"]] == [(3, 0.001), (3, 0.5)]
    assert "square_avg" in generator["state"]["generator.2.weight"]
    assert (run.path / "report.png").exists()
    cli.draws_report = False
    cli("posthoc run --sigma-rel 0.1")
    cli("export run --weights posthoc-power-0.1 -o out.pt")
    assert len(torch.load("out.pt")) == 6
    assert "from posthoc-power-0.1 at step 10" in cli(f"{GAN} train.init_from=out.pt train.steps=1")
