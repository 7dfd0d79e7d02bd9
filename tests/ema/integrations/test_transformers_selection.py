"""The weights whose metric selects are the ones that predict, and that are saved and pushed."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers.trainer

import ema
from tests.ema.integrations.test_transformers import curve, gpt, lora, make, rows, trained
from tests.helpers import assert_same, snapshot

pytestmark = pytest.mark.filterwarnings("ignore")
SELECTING = {"metric_for_best_model": "eval_ema-0.9_loss", "max_steps": 6}
ENDINGS = {
    "last": {},
    "best": {"load_best_model_at_end": True},  # an early one
    "unsaved": {"save_strategy": "no"},
}
endings = pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)


def saved_in(folder, model=gpt):
    return ema.read_checkpoint(folder, model())


def weights_that_train_on(trainer, checkpoint=None):
    starts = []

    class Watching(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            starts.append(snapshot(model))

    trainer.add_callback(Watching())
    trainer.train(checkpoint)
    return starts[0]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that gets what would be uploaded."""

    def upload_folder(*_, folder_path, ignore_patterns, **__):
        ignore = shutil.ignore_patterns(*ignore_patterns)
        shutil.copytree(folder_path, tmp_path / "hub", ignore=ignore, dirs_exist_ok=True)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = SimpleNamespace(repo_id="nobody/model")
    for owner in (huggingface_hub.HfApi, transformers.trainer):  # transformers 4 has its own names
        monkeypatch.setattr(owner, "upload_folder", upload_folder, raising=False)
        monkeypatch.setattr(owner, "create_repo", lambda *_, **__: repository, raising=False)
    return tmp_path / "hub"


@endings
@pytest.mark.parametrize("model", [gpt, lora])
def test_the_selected_average_is_delivered(tmp_path, hub, ending, model):
    callback = trained(trainer := make(tmp_path / "run", model(), **SELECTING | ending))
    step = trainer.state.best_global_step if ending is ENDINGS["best"] else 6
    loss = pytest.approx(curve(trainer, "eval_ema-0.9_loss")[step // 3 - 1])
    assert trainer.predict(rows(9, 1)).metrics["test_loss"] == loss
    assert trainer.evaluate(metric_key_prefix="test")["test_loss"] == loss
    trainer.save_model(tmp_path / "saved")
    callback.save_model(tmp_path / "callback")
    trainer.push_to_hub()
    for folder in (tmp_path / "saved", tmp_path / "callback", hub):
        found = saved_in(folder, model)
        assert_same([found.raw, found.weights], [callback.average.weights("ema-0.9"), None])


@endings
def test_checkpoints_and_further_training_have_the_raw_weights(tmp_path, ending):
    make(tmp_path / "plain", max_steps=6).train()
    trained(trainer := make(tmp_path / "run", **SELECTING | ending))
    for folder in (tmp_path / "run").glob("checkpoint-*"):
        assert_same(saved_in(folder).raw, saved_in(tmp_path / "plain" / folder.name).raw)
    step = 3 if ending is ENDINGS["best"] else 6
    trainer.save_model()
    raw = saved_in(tmp_path / f"plain/checkpoint-{step}").raw
    assert_same(weights_that_train_on(trainer), raw)


def test_weights_that_the_user_loads_after_training_stay(tmp_path):
    trained(trainer := make(tmp_path, **SELECTING | ENDINGS["best"]))
    trainer.model.load_state_dict(expected := gpt().state_dict())
    assert_same(weights_that_train_on(trainer), expected)


def test_resuming_after_the_best_average_was_loaded(tmp_path):
    trained(trainer := make(tmp_path, **SELECTING | ENDINGS["best"]))
    raw = saved_in(tmp_path / "checkpoint-6").raw
    assert_same(weights_that_train_on(trainer, str(tmp_path / "checkpoint-6")), raw)


def test_the_users_own_choice_wins(tmp_path):
    callback = trained(trainer := make(tmp_path, **SELECTING))
    loss = pytest.approx(curve(trainer, "eval_ema-0.5_loss")[-1])
    with callback.average.applied("ema-0.5"):
        assert trainer.predict(rows(9, 1)).metrics["test_loss"] == loss
    callback.save_model(tmp_path / "named", "ema-0.5")
    callback.average.copy_to(name="ema-0.5")
    trainer.save_model(tmp_path / "copied")
    for folder in ("named", "copied"):
        assert_same(saved_in(tmp_path / folder).raw, callback.average.weights("ema-0.5"))


def test_the_selected_average_is_saved_after_ctrl_c(tmp_path):
    class Interrupting(transformers.TrainerCallback):
        def on_save(self, *_, **__):
            raise KeyboardInterrupt

    trainer = make(tmp_path, given={"callbacks": [Interrupting()]}, **SELECTING)
    with pytest.raises(KeyboardInterrupt):
        trained(trainer)
    (loss,) = curve(trainer, "eval_ema-0.9_loss")
    assert trainer.predict(rows(9, 1)).metrics["test_loss"] == pytest.approx(loss)
    trainer.save_model()
    averages = torch.load(tmp_path / "checkpoint-3/ema.pt")["averages"]["ema-0.9"]
    assert_same({name: saved_in(tmp_path).raw[name] for name in averages}, averages)


@pytest.mark.parametrize("metric", [None, "eval_loss"])
def test_otherwise_raw_stays_with_the_averages_beside_it(tmp_path, hub, metric):
    pushing = {"push_to_hub": True, "save_strategy": "no", "metric_for_best_model": metric}
    callback = trained(trainer := make(tmp_path / "run", max_steps=3, **pushing))
    loss = pytest.approx(curve(trainer, "eval_loss")[-1])
    assert trainer.predict(rows(9, 1)).metrics["test_loss"] == loss
    trainer.save_model(tmp_path / "saved")
    for folder in (tmp_path / "saved", hub):
        assert_same(saved_in(folder).raw, snapshot(trainer.model))
        assert_same(torch.load(folder / "ema.pt"), callback.average.state_dict())
    callback.save_model(tmp_path / "saved", "ema-0.9")
    assert saved_in(tmp_path / "saved").weights is None


def test_weights_that_the_user_loads_are_saved_as_they_are_but_a_cast_is_no_change(tmp_path):
    callback = trained(trainer := make(tmp_path, **SELECTING))
    trainer.model.double()
    trainer.save_model(tmp_path / "cast")
    found = saved_in(tmp_path / "cast").raw
    torch.testing.assert_close(found, callback.average.weights("ema-0.9"), check_dtype=False)
    trainer.model.float().load_state_dict(expected := gpt().state_dict())
    with pytest.warns(UserWarning, match="has changed since training"):
        trainer.save_model(tmp_path / "loaded")
    assert_same(saved_in(tmp_path / "loaded").raw, expected)


@pytest.mark.parametrize("metric", [None, "eval_ema-0.9_loss"])
def test_a_merged_adapter_is_saved(tmp_path, metric):
    trained(trainer := make(tmp_path, lora(), max_steps=6, metric_for_best_model=metric))
    trainer.model = trainer.model.merge_and_unload()
    trainer.save_model(tmp_path / "merged")
    assert_same(saved_in(tmp_path / "merged").raw, trainer.model.state_dict())


@pytest.mark.parametrize("options", [{"max_steps": 3}, SELECTING])
def test_a_model_that_is_resized_after_training_is_saved_as_it_is(tmp_path, options):
    trained(trainer := make(tmp_path / "run", model := gpt(), **options))
    model.resize_token_embeddings(model.config.vocab_size + 2, mean_resizing=False)
    trainer.save_model(tmp_path / "saved")
    assert_same(snapshot(type(model).from_pretrained(tmp_path / "saved")), snapshot(model))
