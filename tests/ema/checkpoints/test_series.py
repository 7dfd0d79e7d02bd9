"""Which checkpoints a folder has, their steps, and whether they are of one run."""

import json
import os
import re
import shlex
import warnings
from pathlib import Path

import pytest
import torch

import ema
from tests.ema.checkpoints.kinds import saved_as

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def at_steps(*steps):
    return lambda i: {"model": {"weight": torch.full([2], float(i))}, "step": steps[i]}


def value(average):
    return float(average.weights["weight"].mean())


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        ("step-9.pt step-10.pt step-100.pt", [9, 10, 100]),
        ("9steps.pt 10steps.pt", [9, 10]),
        ("gpt2_5k.pt gpt2_10k.pt", None),
        ("checkpoint-500/model.pt checkpoint-1000/model.pt", None),
        ("epoch=1-step=90-loss=0.7.ckpt epoch=2-step=180-loss=0.5.ckpt", [90, 180]),
        ("iter_0000900/model.pt iter_0001000/model.pt", [900, 1000]),
        ("step500.pt step1k.pt step1.5k.pt", [500, 1000, 1500]),
        ("step_500k.pt step_1M.pt step_1.5M.pt", [500_000, 1_000_000, 1_500_000]),
        ("snap-002000kimg.pt snap-004000kimg.pt", None),
        ("checkpoint44.pt checkpoint45.pt", None),
        ("model_100.pt model_200.pt", None),
        ("checkpoints/checkpoint_0/model.bin checkpoints/checkpoint_1/model.bin", None),
        ("epoch_9.pt epoch_10.pt", None),
        ("1000epoch.pt 2000epoch.pt", None),
        ("epoch9_acc72.pt epoch10_acc71.pt", None),
        ("epoch0_step400.pt epoch0_step800.pt epoch1_step200.pt", None),
        ("model-20260101.pt model-20260102.pt", None),
        ("seed1000.pt seed2000.pt", None),
        ("a.pt b.pt", None),
    ],
)
def test_steps_from_names(names, steps):
    paths, average = saved_as(names), ema.average_checkpoints(".")
    assert average.steps == steps
    assert all(map(Path.is_relative_to, paths, average.paths)) and len(average.paths) == len(paths)
    if not steps:
        with pytest.raises(ValueError, match="a decay needs the steps, but"):
            ema.average_checkpoints(".", 0.9)


def test_numbers_that_may_count_epochs_come_with_the_way_out():
    saved_as("model_40.pt model_80.pt model_120.pt")
    with pytest.raises(ValueError, match=r"may count epochs.* are steps: 40 80 120\)"):
        ema.average_checkpoints(".", 0.9)


def test_the_step_inside_comes_before_the_name():
    def content(index):
        history = [{"num_updates": 7}, {"num_updates": 4400 + 100 * index}]
        return {"model": {"weight": torch.full([2], float(index))}, "optimizer_history": history}

    saved_as("checkpoint44.pt checkpoint45.pt checkpoint46.pt", content)
    assert ema.average_checkpoints(".", 0.99).steps == [4400, 4500, 4600]
    paths = saved_as("step-1.pt step-2.pt", at_steps(20, 10))
    assert ema.average_checkpoints(paths).paths == paths[::-1]


@pytest.mark.parametrize(("restarts", "steps"), [(False, [3, 6, 9]), (True, None)])
def test_the_optimizers_count_is_the_step_unless_it_restarts(restarts, steps):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(3):
        if restarts and epoch == 2:
            optimizer.state.clear()
        for _ in range(3 + (restarts and epoch == 2)):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        content = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(content | {"epoch": epoch}, f"checkpoint-{epoch}.pt")
    assert ema.average_checkpoints(".").steps == steps


@pytest.mark.parametrize(
    "names",
    [
        "epoch8_acc73.pt epoch9_acc72.pt epoch10_acc71.pt",
        "model_20261230_090000.pt model_20261230_180000.pt model_20261231_030000.pt",
        "model_90_warmup.pt model_200_stable.pt model_300_decay.pt",
        "net_2026-01-30_aug.pt net_2026-01-31_aug.pt net_2026-02-01_aug.pt",
        "e0_it8.pt e0_it90.pt e1_it2.pt",
        "2025-12-31_23-10/w.pt 2026-01-01_08-05/w.pt 2026-01-01_09-00/w.pt",
    ],
)
def test_the_last_is_the_newest_in_whatever_order_they_come(names):
    assert value(ema.average_checkpoints(sorted(saved_as(names))[::-1], last=1)) == 2


@pytest.mark.parametrize("option", [{"last": 2}, {"anneal": "sqrt"}])
@pytest.mark.parametrize(
    "names",
    [
        "loss=0.9.pt loss=0.5.pt",
        "12-31-2026.pt 01-01-2027.pt",
        "30-Dec-2026.pt 02-Jan-2027.pt",
        "Nov30_1200.pt Dec01_0900.pt",
        "Jan30_23-10.pt Jan31_08-00.pt Feb01_07-00.pt",
        "2026-01-01_09-00AM.pt 2026-01-01_01-00PM.pt",
    ],
)
def test_an_order_is_never_made_up(option, names):
    paths = saved_as(names)
    with pytest.raises(ValueError, match="the order is unknown"):
        ema.average_checkpoints(".", **option)
    steps = range(1, len(paths) + 1)
    assert ema.average_checkpoints(paths, steps=steps, **option).paths[-1] == paths[-1]


def test_saves_at_epochs_and_at_steps_are_ordered_together():
    paths = saved_as("step_5.pt epoch_1.pt step_10.pt epoch_2.pt", at_steps(5, 8, 10, 16))
    assert ema.average_checkpoints(".").paths == paths


@pytest.mark.parametrize("other", ["model_wide_#.pt", "model_#_wide.pt"])
def test_the_glob_for_one_of_two_series_works(other):
    paths = saved_as("model_1.pt model_2.pt model_10.pt")
    saved_as(" ".join(other.replace("#", number) for number in "12"))
    with pytest.raises(ValueError, match="several kinds") as refusal:
        ema.average_checkpoints(".")
    assert ema.average_checkpoints(str(refusal.value).split("'")[1]).paths == paths


@pytest.mark.parametrize(
    "name",
    [
        "net_{}_step{}.pt",
        "net_step{1}_{0}.pt",
        "net50_{}_{}00.pt",
        "net_{}_{}.pt",
        "resnet18_{}_{}0.pt",
        "net_{1}_{0}.pt",
        "resnet_50_{}_{}00.pt",
    ],
)
def test_a_months_name_that_may_be_no_date_tells_two_series_apart(name):
    tagged = [("aug", 1), ("dec", 2), ("aug", 3), ("dec", 4)]
    saved_as(" ".join(name.format(*each) for each in tagged))
    with pytest.raises(ValueError, match="several kinds"):
        ema.average_checkpoints(".")


@pytest.mark.parametrize(
    "names",
    [
        "Nov29_step1.pt Nov30_step2.pt Dec01_step3.pt Dec02_step4.pt",
        "m_Dec2026_step100.pt m_Dec2026_step200.pt m_Jan2027_step300.pt",
        "step100_1130AM.pt step200_1150AM.pt step300_1210PM.pt",
        "cifar_10_aug_8.pt cifar_10_aug_9.pt cifar_10_aug_10.pt cifar_10_aug_11.pt",
        "net_aug_90_step1.pt net_aug_95_step2.pt net_aug_100_step3.pt",
        "vae_dec_1_14.20.pt vae_dec_2_11.03.pt vae_dec_3_9.51.pt",
    ],
)
def test_a_calendar_word_does_not_split_a_series(names):
    paths = saved_as(names)
    assert ema.average_checkpoints(".").paths == paths


def test_days_that_may_be_counts_are_averaged_once_they_are_named():
    paths = saved_as("net_Nov29.pt net_Nov30.pt net_Dec01.pt")
    with pytest.raises(ValueError, match=r"several kinds .* or name each"):
        ema.average_checkpoints(".")
    assert value(ema.average_checkpoints(paths)) == 1


def test_two_models_in_one_folder_are_not_mixed():
    saved_as("small_step1.pt small_step3.pt wide_step2.pt wide_step4.pt")
    for source in (".", "*.pt"):
        with pytest.raises(ValueError, match=r"several kinds .* such as 'small_step\*\.pt'"):
            ema.average_checkpoints(source)
    saved_as("y/net_step1.pt y/net_step3.pt y/net_dec_step2.pt y/net_dec_step4.pt")
    with pytest.raises(ValueError, match="several kinds"):  # `dec` is a month's name too
        ema.average_checkpoints("y")
    saved_as("x/seed0_step1.pt x/seed0_step2.pt x/seed1_step1.pt x/seed1_step2.pt")
    with pytest.raises(ValueError, match=r"several kinds .* such as 'x/seed0_step\*\.pt'"):
        ema.average_checkpoints("x")


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        ("0/checkpoints/last.pt 1/checkpoints/last.pt 2/checkpoints/last.pt", (3, 4, 5)),
        ("0/model.pt 1/model.pt 2/model.pt", (4, 4, 3)),
        ("qwen2-math/step-5.pt qwen2-code/step-8.pt", (5, 8)),
        ("baseline.pt lr1e-3.pt lr3e-4.pt lr0.1_ema.pt", (1, 2, 3, 4)),
        ("adam.pt sgd.pt lion.pt", (4, 4, 3)),
        ("adam_seed0.pt adam_seed1.pt sgd_seed0.pt sgd_seed1.pt", (1, 2, 3, 4)),
    ],
)
def test_sources_that_are_ingredients(names, steps):
    paths = saved_as(names, at_steps(*steps))
    for sources in (".", paths) if "checkpoints" not in names else (".",):
        average = ema.average_checkpoints(sources)
        assert average.is_soup and len(average.paths) == len(paths)


@pytest.mark.parametrize(
    "names",
    [
        "net_lr0.001_1.pt net_lr0.001_2.pt net_lr0.001_3.pt",
        "model.ckpt model-v1.ckpt model-v2.ckpt",
        "checkpoint-5/model.pt best/model.pt checkpoint-15/model.pt",
    ],
)
def test_sources_that_are_one_run(names):
    assert ema.average_checkpoints(saved_as(names, at_steps(5, 10, 15))).steps == [5, 10, 15]


def test_two_saves_of_one_step_count_once():
    paths = saved_as("0.pt 1.pt last.pt", lambda i: at_steps(0, 1)(min(i, 1)))
    for source in (".", "*.pt", paths):
        average = ema.average_checkpoints(source)
        assert average.paths == paths[:2] and "last.pt" in average.notes[0]
    assert ema.average_checkpoints(paths, steps=[10, 20]).paths == paths[:2]


@pytest.mark.parametrize(
    ("names", "steps"),
    [("0.pt 1.pt last.pt", (0, 1, 1)), ("epoch=0-step=5.ckpt epoch=0-step=5-v1.ckpt", (5, 5))],
)
def test_other_weights_at_one_step_are_another_runs(names, steps):
    with pytest.raises(ValueError, match="are of one step, but their weights differ"):
        ema.average_checkpoints(saved_as(names, at_steps(*steps)))


def test_copies_and_averages_beside_a_series_are_left_out():
    paths = saved_as("step-1.pt step-2.pt best-1.pt best-2.pt step-2-avg-5.pt ema-step-2.pt")
    average = ema.average_checkpoints(".")
    assert average.paths == paths[:2] and "best-1.pt, best-2.pt" in average.notes[0]
    assert ema.average_checkpoints("best-*").paths == paths[2:4]


def test_an_earlier_average_named_by_its_range_is_left_out():
    paths = saved_as("step_10.pt step_15.pt step_20.pt step_10-15.pt")
    assert ema.average_checkpoints(".").paths == paths[:3]


def test_icefalls_folder():
    def content(index):
        sets = {"model": {"weight": torch.full([2, 2], 1.0 * index)}}
        sets["model_avg"] = {"weight": torch.full([2, 2], 9.0 * index, dtype=torch.float64)}
        state = {
            key: {"epoch": index} for key in ("optimizer", "scheduler", "grad_scaler", "sampler")
        }
        return sets | state | {"batch_idx_train": (40, 50, 80, 50)[index], "cur_epoch": index // 2}

    paths = saved_as("checkpoint-40.pt epoch-1.pt checkpoint-80.pt best-valid-loss.pt", content)
    (average := ema.average_checkpoints(".")).save("out.pt")
    assert (average.paths, average.steps) == (paths[:3], [40, 50, 80])
    out = torch.load("out.pt")
    assert out.keys() == {"model", "model_avg", "batch_idx_train", "cur_epoch"}
    assert [float(out[key]["weight"].mean()) for key in ("model", "model_avg")] == [1, 1]


def test_a_number_in_the_models_name_makes_no_series():
    paths = saved_as("resnet50_e1.pt resnet50_e2.pt resnet50_final.pt mean_2.pt")
    assert ema.average_checkpoints(".").paths == paths[:2]
    paths = saved_as("x/model.ckpt x/model-v1.ckpt x/model-v2.ckpt", at_steps(1, 2, 3))
    assert ema.average_checkpoints("x").paths == paths


@pytest.mark.parametrize("inside", ["best.pt last.pt", "checkpoint-9/model.pt final/model.pt"])
def test_a_run_gives_its_final_model(inside):
    saved_as(" ".join(f"{run}/{name}" for run in "ab" for name in inside.split()))
    average = ema.average_checkpoints(".")
    assert list(average.weights) == ["weight"] and value(average) == 2


def test_dated_folders_of_whole_runs_are_ingredients():
    runs = ["2026-03-01_10-15", "2026-03-02_09-00", "baseline"]
    files = ["checkpoint-5/pytorch_model.bin", "pytorch_model.bin"]
    saved_as(" ".join(f"{run}/{file}" for run in runs for file in files))
    average = ema.average_checkpoints(".")
    assert average.is_soup and average.paths == list(map(Path, runs)) and value(average) == 3


def test_a_final_save_without_a_step_counts_once():
    names = "step-1/w.pt step-2/w.pt final/w.pt"
    paths = saved_as(names, lambda index: {"weight": torch.full([2], min(1.0, 1.0 * index))})
    for source in ("*/w.pt", paths):
        assert ema.average_checkpoints(source).steps == [1, 2]


def test_a_glob_in_a_folder_with_brackets():
    paths = saved_as("run[v2]/step-1.pt run[v2]/step-2.pt run[v2]/optimizer.pt")
    assert ema.average_checkpoints("run[v2]/step-*").paths == paths[:2]
    with pytest.raises(ValueError, match="matches only what seems to hold no weights"):
        ema.average_checkpoints("run[v2]/o*")


def test_lightnings_folder_of_logs():
    inner = "lightning_logs/version_0/checkpoints"
    saved_as(f"{inner}/epoch=0-step=5.ckpt {inner}/epoch=1-step=10.ckpt")
    assert ema.average_checkpoints(".").steps == [5, 10]


def walk(steps):
    """Weights that move at random from a common start."""
    start = torch.randn(30, 30, generator=torch.Generator().manual_seed(0))
    moves = (0.01 * torch.randn(steps, 30, 30)).cumsum(0)
    return lambda index: {"weight": start + moves[index]}


def written_in_order(paths):
    for time, path in enumerate(paths, start=1):
        for file in [path, *path.glob("*")]:
            os.utime(file, (time, time))


def test_a_copied_run_whose_learning_rate_fell_is_one_run():
    start, moves = (
        torch.randn(30, 30),
        torch.randn(3, 30, 30) * torch.tensor([1, 0.1, 0.01]).view(3, 1, 1),
    )
    paths = saved_as(
        "step-500.pt step-1000.pt step-1500.pt", lambda i: {"w": start + moves[: i + 1].sum(0)}
    )
    written_in_order(sorted(paths))
    assert ema.average_checkpoints(".").paths == paths


def test_a_run_that_wrote_over_the_start_of_another():
    paths = saved_as(" ".join(f"step-{step}.pt" for step in range(1, 9)), walk(8))
    written_in_order(paths[5:] + paths[:5])  # as a copy may leave them
    assert len(ema.average_checkpoints(".").paths) == 8
    saved_as(" ".join(map(str, paths[:5])), walk(5))
    with pytest.raises(
        ValueError, match=r"step-5.pt and step-6.pt seem to be of different runs .*-5.pt; or"
    ):
        ema.average_checkpoints(".")
    assert len(ema.average_checkpoints(".", steps=range(8)).paths) == 8


@pytest.mark.parametrize("logging_steps", [1, 500])
def test_a_second_shorter_run_of_the_trainer(tiny_lm, logging_steps):
    import transformers

    def train(steps, resume=None, **saving):
        saving |= {"save_steps": 1, "logging_steps": logging_steps, "report_to": "none"}
        arguments = transformers.TrainingArguments("run", max_steps=steps, use_cpu=True, **saving)
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny_lm)
        data = [{"input_ids": ids, "labels": ids} for ids in torch.arange(32).view(8, 4)]
        transformers.Trainer(model, arguments, train_dataset=data).train(resume)

    train(3)
    train(4, resume=True)
    if logging_steps == 1:
        assert ema.average_checkpoints("run").steps == [1, 2, 3, 4]
    else:  # without a log, nothing tells this from a second run
        with pytest.raises(ValueError, match=r"\(max_steps differs\).* `steps` \(1 2 3 4\)"):
            ema.average_checkpoints("run")
    train(2)
    with pytest.raises(
        ValueError, match=r"different runs .* run/checkpoint-1 run/checkpoint-2; or"
    ):
        ema.average_checkpoints("run")
    written_in_order(sorted(Path("run").iterdir()))  # as in a copy
    with pytest.raises(ValueError, match="checkpoint-2 and run/checkpoint-3 seem to be of diff"):
        ema.average_checkpoints("run")


def fit_with_lightning(epochs, batch_size=8, lr=0.001, seed=0, resume=None):
    """Into the folder `run`. Returns the files that it added, oldest first."""
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(32, 32)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.lr)

    torch.manual_seed(seed)
    model, before = Model(lr), set(Path("run").glob("*"))
    saving = lightning.pytorch.callbacks.ModelCheckpoint("run", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    with warnings.catch_warnings(action="ignore"):
        lightning.Trainer(max_epochs=epochs, accelerator="cpu", callbacks=[saving], **quiet).fit(
            model, torch.utils.data.DataLoader(torch.randn(64, 32), batch_size), ckpt_path=resume
        )
    return sorted(set(Path("run").glob("*")) - before)


@pytest.mark.parametrize(
    ("epochs", "second", "sign"),
    [
        (2, {"epochs": 3, "batch_size": 2, "lr": 0.005}, "lr differs"),
        (3, {"epochs": 3, "batch_size": 13}, "the later epoch has the earlier step"),
        (2, {"epochs": 2, "batch_size": 13, "seed": 1}, "the weights jump"),
        (3, {"epochs": 3, "seed": 1}, "are of one step"),
        (1, {"epochs": 3, "seed": 1}, "are of one step"),
    ],
)
def test_the_run_that_is_suggested_out_of_two_is_the_second(epochs, second, sign):
    first, second = fit_with_lightning(epochs), fit_with_lightning(**second)
    written_in_order(first + second)
    with pytest.raises(ValueError, match=sign) as refusal:
        ema.average_checkpoints("run")
    suggested = shlex.split(re.search("such as (.*?);", str(refusal.value))[1])
    assert ema.average_checkpoints(suggested).paths == second


def test_lightnings_runs_that_are_named_by_their_rates_are_ingredients():
    for epochs, lr in ((1, 0.001), (2, 0.005)):
        last = fit_with_lightning(epochs, lr=lr)[-1]
        last.rename(f"lr={lr}-{last.name}")
    assert ema.average_checkpoints(sorted(Path().glob("lr=*"))).is_soup


def test_two_runs_that_name_each_save_by_its_current_rate_are_not_mixed():
    paths = fit_with_lightning(2) + fit_with_lightning(2, batch_size=13, lr=0.005)
    for index, path in enumerate(paths, start=1):
        path.rename(path.with_stem(f"{path.stem}-lr=0.00{index}"))
    with pytest.raises(ValueError, match="lr differs"):
        ema.average_checkpoints("run")


def test_a_longer_run_of_lightning_at_another_rate_is_no_resumed_one():
    first = fit_with_lightning(2)
    resumed = fit_with_lightning(3, resume=first[-1])
    assert ema.average_checkpoints("run").paths == first + resumed
    *earlier, _ = fit_with_lightning(5, lr=0.005)
    for path in earlier:  # as if it kept only its last
        path.unlink()
    with pytest.raises(ValueError, match=r"\(lr differs\); name one run's checkpoints; or"):
        ema.average_checkpoints("run")


@pytest.mark.parametrize("inner", ["/model.pt", ".pt"])
@pytest.mark.parametrize("steps", [(None,) * 4, (9, 9, 9, 9), (9, 3, 9, 5), (9, 3, 7, 5)])
def test_ingredients_have_no_steps_and_keep_their_order(inner, steps):
    rates = ["0.001", "0.003", "0.01", "0.03"]
    saved_as(" ".join(f"lr{rate}{inner}" for rate in rates), at_steps(*steps))
    given = [Path(f"lr{rate}{inner.removesuffix('/model.pt')}") for rate in rates]
    for sources in (given, "lr*", "."):
        average = ema.average_checkpoints(sources, coefficients=[4, 3, 2, 1])
        assert (average.paths, average.steps, average.is_soup) == (given, None, True)
        assert value(average) == pytest.approx(1)
    assert ema.average_checkpoints(given[::-1]).paths == given[::-1]
    with pytest.raises(ValueError, match="of different runs"):
        ema.average_checkpoints(given, 0.9)


@pytest.mark.parametrize("form", ["checkpoint-{}/model.pt", "checkpoints/{}.pt", "step-{}.pt"])
def test_a_sweep_gives_the_newest_checkpoint_of_each_run(form):
    names = [f"sweep/{run}/{form.format(step)}" for run in "ab" for step in (90, 100)]
    saved_as(" ".join(names))
    for sources in ("sweep", ["sweep/a", "sweep/b"]):
        average = ema.average_checkpoints(sources)
        assert average.is_soup and list(average.weights) == ["weight"] and value(average) == 2


def test_a_trainers_log_proves_that_a_copied_folder_is_one_run():
    paths = saved_as(" ".join(f"checkpoint-{step}/pytorch_model.bin" for step in (1, 2, 3)))
    for step, path in enumerate(paths, start=1):
        state = {"global_step": step, "max_steps": step, "log_history": [{"loss": 1.0}] * step}
        path.with_name("trainer_state.json").write_text(json.dumps(state))
    written_in_order(paths[::-1])
    assert ema.average_checkpoints(".").steps == [1, 2, 3]


def test_ingredients_that_share_no_starting_point_get_a_warning():
    with warnings.catch_warnings(action="error"):
        ema.average_checkpoints(saved_as("a.pt b.pt", lambda _: walk(50)(49)))
    unrelated = saved_as("c.pt d.pt", lambda _: torch.nn.Linear(30, 30).state_dict())
    with pytest.warns(UserWarning, match="c.pt and d.pt seem to share no starting point"):
        ema.average_checkpoints(unrelated)
