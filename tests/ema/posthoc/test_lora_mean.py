"""The mean of LoRA adapters, measured by their effect in the library that loads them."""

import copy
import json
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import ema
from ema.checkpoints import open_checkpoint
from tests.ema.checkpoints.kinds import index_of_shards


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(40, 32), nn.Conv2d(16, 24, 3)
        self.first, self.second, self.head = nn.Linear(32, 48), nn.Linear(48, 3), nn.Linear(3, 2)


@pytest.fixture
def base():
    return Net()


def adapted(base, **options):
    modules = {"target_modules": ["embed", "conv", "first", "second"], "modules_to_save": ["head"]}
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**(modules | options)))
    return moved(model, 1)


def moved(model, size):
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data += size * torch.randn_like(parameter)
    return model


def effects(model, base):
    merged = copy.deepcopy(model).merge_and_unload().state_dict()
    return {name: merged[name] - own for name, own in base.state_dict().items() if "weight" in name}


def assert_is_the_mean(found, each, coefficients):
    for name, effect in found.items():
        mean = sum(c * own[name] for c, own in zip(coefficients, each, strict=True))
        assert (effect - mean).norm() < 0.01 * mean.norm(), name


@pytest.mark.filterwarnings("error:.*starting point")
@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize(
    "configs",
    [
        [{"r": 4}] * 3,
        [{"r": 2, "lora_alpha": 32}, {"r": 8, "use_rslora": True}, {"r": 4, "lora_alpha": 1}],
        [{"r": 2}, {"r": 3}, {"rank_pattern": {"first": 2}, "alpha_pattern": {"conv": 3}}],
        [{"r": 2}, {"r": 3}, {"r": 4, "use_rslora": True}],
    ],
)
def test_adapters_of_other_seeds_ranks_and_scales(tmp_path, base, configs, safe):
    models = [adapted(base, **config) for config in configs]
    paths = [tmp_path / f"rank{index}" for index in range(3)]
    for model, path in zip(models, paths, strict=True):
        model.save_pretrained(path, safe_serialization=safe)
    (average := ema.average_checkpoints(paths, coefficients=[5, 3, 2])).save(tmp_path / "out")
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "out")
    assert_is_the_mean(effects(loaded, base), [effects(m, base) for m in models], [0.5, 0.3, 0.2])
    assert f"the rank {loaded.peft_config['default'].r}." in str(average.notes)


def test_checkpoints_that_lie_close_keep_their_rank_and_config(tmp_path, base):
    model, each = adapted(base, r=4, rank_pattern={"first": 2}), []
    for step in (1, 2, 3):
        moved(model, 0.02).save_pretrained(tmp_path / f"step-{step}")
        each.append(effects(model, base))
    (average := ema.average_checkpoints(tmp_path)).save(tmp_path / "out")
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "out")
    assert_is_the_mean(effects(loaded, base), each, [1 / 3] * 3)
    configs = [(tmp_path / name / "adapter_config.json").read_text() for name in ("out", "step-3")]
    assert configs[0] == configs[1] and average.reliable


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}])
def test_adapters_inside_a_models_checkpoint_need_their_config(tmp_path, base, options):
    models = [adapted(base, r=2, lora_alpha=alpha, **options) for alpha in (20, 6)]
    paths = [tmp_path / name / "last.ckpt" for name in "ab"]
    for path, model in zip(paths, models, strict=True):
        path.parent.mkdir()
        torch.save({"state_dict": model.state_dict(), "epoch": 3}, path)
    for path, model in zip(paths, models, strict=True):
        with pytest.raises(ValueError, match=r"not tell LoRA's scale.* as \S+/adapter_config.json"):
            ema.average_checkpoints(paths).save(tmp_path / "out.ckpt")
        model.peft_config["default"].save_pretrained(path.parent)
    (average := ema.average_checkpoints(paths)).save(tmp_path / "out.ckpt")
    assert "the rank 4." in str(average.notes)
    for state in (torch.load(tmp_path / "out.ckpt")["state_dict"], average.weights):
        (model := adapted(base, r=4, lora_alpha=6, **options)).load_state_dict(state)
        assert_is_the_mean(effects(model, base), [effects(m, base) for m in models], [0.5, 0.5])


def test_one_config_does_not_serve_adapters_of_two_ranks(tmp_path, base):
    for name, rank in (("a", 4), ("b", 8)):
        model = adapted(base, r=rank, lora_alpha=rank**2)
        torch.save(peft.get_peft_model_state_dict(model), tmp_path / f"{name}.pt")
    with pytest.raises(ValueError, match="put each adapter in a folder of its own"):
        ema.average_checkpoints([tmp_path / "a.pt", tmp_path / "b.pt"])
    model.peft_config["default"].save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"a\.pt has the rank 4, and its config states another"):
        ema.average_checkpoints([tmp_path / "a.pt", tmp_path / "b.pt"])


def test_a_language_models_transformer_is_no_diffusion_model(tmp_path):
    for name in "ab":
        model = nn.ModuleDict({"transformer": nn.ModuleDict({"blocks": Net()})})
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["first"]), model)
        save_file(peft.get_peft_model_state_dict(moved(model, 1)), tmp_path / f"{name}.safetensors")
    with pytest.raises(ValueError, match="do not tell LoRA's scale"):
        ema.average_checkpoints(tmp_path).save(tmp_path / "out.safetensors")


def test_an_average_of_a_down_proj_is_no_diffusion_models(tmp_path):
    for step in (1, 2):
        factors = {"A": torch.randn(2, 9), "B": torch.randn(7, 2)}
        state = {f"down_proj.lora_{side}.weight": t for side, t in factors.items()}
        torch.save({"model": state, "ema": copy.deepcopy(state)}, tmp_path / f"step-{step}.pt")
    with pytest.raises(ValueError, match="do not tell LoRA's scale"):
        ema.average_checkpoints(tmp_path, weights="ema").save(tmp_path / "out.pt")


def test_a_listed_average_of_the_factors(tmp_path, base):
    model, each = adapted(base, r=2, target_modules=["first"], modules_to_save=None), []
    model.peft_config["default"].save_pretrained(tmp_path)
    for step in (1, 2):
        average = moved(copy.deepcopy(moved(model, 1)), 0.1)
        listed = [p.data for p in average.parameters() if p.requires_grad]
        torch.save({"model": model.state_dict(), "ema": listed}, tmp_path / f"step-{step}.pt")
        each.append(effects(average, base))
    model = adapted(base, r=4, target_modules=["first"], modules_to_save=None)
    model.load_state_dict(ema.average_checkpoints(tmp_path, weights="ema").weights)
    assert_is_the_mean({"first.weight": effects(model, base)["first.weight"]}, each, [0.5, 0.5])


def test_a_pair_that_lies_in_two_shards(tmp_path):
    files = []
    for folder in (tmp_path / "a", tmp_path / "b"):
        files.append({"q.lora_A.weight": torch.randn(2, 9), "q.lora_B.weight": torch.randn(7, 2)})
        peft.LoraConfig(r=2, lora_alpha=2).save_pretrained(folder)
        index_of_shards(SimpleNamespace(state_dict=files[-1].copy), folder)
    ema.average_checkpoints(tmp_path).save(tmp_path / "out")
    rank = peft.LoraConfig.from_pretrained(tmp_path / "out").r
    out = open_checkpoint(tmp_path / "out").load()
    found, *each = ({"q": f["q.lora_B.weight"] @ f["q.lora_A.weight"]} for f in [out, *files])
    assert_is_the_mean({"q": found["q"] * 2 / rank}, each, [0.5, 0.5])


def own_models(folder, names, shapes, spread):
    """Files of a model whose own code has LoRA, and so tells no scale."""
    start = [torch.randn(shape) for shape in shapes]
    files = []
    for name in names:
        down, up = (each + spread * torch.randn_like(each) for each in start)
        files.append({"q.weight": torch.eye(32), "q.lora_A": down, "q.lora_B": up})
        torch.save(files[-1], folder / name)
    return files


def test_a_scale_that_nothing_tells_keeps_its_rank(tmp_path):
    files = own_models(tmp_path, ["step-1.pt", "step-2.pt"], [(4, 32), (32, 4)], 0.03)
    found, *each = (
        {"q": f["q.lora_B"] @ f["q.lora_A"]}
        for f in [ema.average_checkpoints(tmp_path).weights, *files]
    )
    assert_is_the_mean(found, each, [0.5, 0.5])
    assert len(ema.average_checkpoints(tmp_path).weights["q.lora_A"]) == 4
    own_models(tmp_path, ["step-1.pt", "step-2.pt", "a.pt", "b.pt"], [(4, 32), (32, 4)], 0.5)
    with pytest.raises(ValueError, match=r"its rank must stay, .* up to [\d.]+% off"):
        ema.average_checkpoints(tmp_path).save(tmp_path / "out.pt")
    with pytest.raises(ValueError, match=r"its rank must stay, .* merge each adapter"):
        ema.average_checkpoints([tmp_path / "a.pt", tmp_path / "b.pt"]).save(tmp_path / "out.pt")


@pytest.mark.parametrize("alpha", ['"16"', "null", "NaN", "0"])
def test_an_alpha_that_is_no_scale(tmp_path, alpha):
    own_models(tmp_path, ["a.pt", "b.pt"], [(4, 32), (32, 4)], 0.5)
    (tmp_path / "adapter_config.json").write_text(f'{{"lora_alpha": {alpha}}}')
    with pytest.raises(ValueError, match=r"lora_alpha is .* in .*adapter_config.json; make it"):
        ema.average_checkpoints(tmp_path)


def test_factors_that_are_kept_transposed_are_not_taken_for_a_product(tmp_path):
    files = own_models(tmp_path, ["step-1.pt", "step-2.pt"], [(32, 4), (4, 32)], 0.03)
    mean = {name: (files[0][name] + files[1][name]) / 2 for name in files[0]}
    torch.testing.assert_close(ema.average_checkpoints(tmp_path).weights, mean)


@pytest.mark.parametrize(
    ("layer", "first", "second", "has_alpha"),
    [
        ("lora_unet_q", "lora_down", "lora_up", True),  # kohya's scripts
        ("diffusion_model.q", "lora_A", "lora_B", True),
        ("transformer.transformer_blocks.0.q", "lora_A", "lora_B", False),
    ],
)
def test_a_diffusion_models_files_in_bfloat16(tmp_path, layer, first, second, has_alpha):
    def effect(file):
        up, down = (file[f"{layer}.{side}.weight"].double() for side in (second, first))
        return {"q": float(file.get(f"{layer}.alpha", len(down))) / len(down) * up @ down}

    files = []
    for name, rank, alpha in [("a", 4, 1), ("b", 8, 8), ("c", 2, 16)]:
        sides = {"alpha": torch.tensor(alpha)} if has_alpha else {}
        sides[f"{first}.weight"] = torch.randn(rank, 64)
        sides[f"{second}.weight"] = torch.randn(64, rank)
        files.append({f"{layer}.{key}": tensor.bfloat16() for key, tensor in sides.items()})
        save_file(files[-1], tmp_path / f"{name}.safetensors")
    ema.average_checkpoints(tmp_path).save(tmp_path / "out.safetensors")
    found = effect(load_file(tmp_path / "out.safetensors"))
    assert_is_the_mean(found, list(map(effect, files)), [1 / 3] * 3)


def test_the_adapters_of_diffusers(tmp_path):
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    base = UNet2DModel(8, block_out_channels=[16], norm_num_groups=4, layers_per_block=1, **blocks)
    base.__class__ = type("Adaptable", (UNet2DModel, _adapter_mixin()), {})

    def effect(model):
        layers = (pair for pair in model.named_modules() if hasattr(pair[1], "lora_A"))
        return {name: layer.get_delta_weight(next(iter(layer.lora_A))) for name, layer in layers}

    each = []
    for name, rank, alpha in [("a", 2, 8), ("b", 3, 1)]:
        model = copy.deepcopy(base)
        model.add_adapter(peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=["to_q"]))
        moved(model, 1).save_lora_adapter(tmp_path / name)
        each.append(effect(model))
    ema.average_checkpoints(tmp_path).save(tmp_path / "out")
    file = "pytorch_lora_weights.safetensors"
    base.load_lora_adapter(tmp_path / "out", prefix=None, weight_name=file, use_safetensors=True)
    assert_is_the_mean(effect(base), each, [0.5, 0.5])


def _adapter_mixin():
    from diffusers.loaders import PeftAdapterMixin

    return PeftAdapterMixin


@pytest.mark.parametrize("kind", [{"init_lora_weights": "pissa"}, {"use_dora": True}])
def test_adapters_without_a_mean_are_no_soup(tmp_path, base, kind):
    for name in "ab":
        adapted(base, target_modules=["first"], **kind).save_pretrained(tmp_path / name)
    with pytest.raises(ValueError, match=r"no product of two factors.* merge each adapter"):
        ema.average_checkpoints(tmp_path)
    (average := ema.average_checkpoints(tmp_path, steps=[1, 2])).save(tmp_path / "out")
    assert "averaged" in str(average.notes) and "within" not in str(average.notes)


def test_adapters_of_different_bases_get_a_warning(tmp_path, base):
    for name in "ab":
        adapted(base).save_pretrained(tmp_path / name)
        file = tmp_path / name / "adapter_config.json"
        file.write_text(
            json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": name})
        )
    with pytest.warns(UserWarning, match=r"different base models \(a, b\)"):
        ema.average_checkpoints(tmp_path)
