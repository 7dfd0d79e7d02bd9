"""The folders that transformers, diffusers and PEFT write."""

import copy
import json

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import ema
from tests.helpers import assert_same, net, snapshot

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def gpt2(layers=1):
    sizes = {"n_embd": 8, "n_layer": layers, "n_head": 2, "n_positions": 8, "vocab_size": 16}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config)


def vit():  # transformers 5 saves it under other names
    config = transformers.ViTConfig(image_size=8, patch_size=4, **SIZES)
    return transformers.ViTForImageClassification(config)


def mixtral():  # and this one with its experts taken apart
    config = transformers.MixtralConfig(vocab_size=16, num_key_value_heads=2, **SIZES)
    return transformers.MixtralForCausalLM(config)


def lora(base, name="default", **options):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, **options)
    return peft.get_peft_model(copy.deepcopy(base), config, name)


def moved(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    return model


@pytest.mark.parametrize("shard", ["1GB", "1KB"])
@pytest.mark.parametrize("make", [gpt2, vit, mixtral])
def test_transformers_folders(tmp_path, make, shard):
    model, other = moved(make()), make()
    model.save_pretrained(tmp_path, max_shard_size=shard)
    file = "model.safetensors" if shard == "1GB" else "model.safetensors.index.json"
    before = snapshot(other)
    for path in (tmp_path, tmp_path / file):
        found = ema.read_checkpoint(path, other)
        assert_same([found.format, found.weights, found.raw], ["plain", None, snapshot(model)])
    assert_same(snapshot(other), before)


@pytest.mark.parametrize(("saved", "message"), [(1, "missing keys"), (3, "unexpected keys")])
def test_a_folder_of_another_model(tmp_path, saved, message):
    gpt2(saved).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        ema.read_checkpoint(tmp_path, gpt2(2))


@pytest.mark.parametrize("adapted", [False, True])
def test_a_trainer_checkpoint_with_our_average(tmp_path, adapted):
    base = gpt2()
    make = (lambda: lora(base)) if adapted else vit
    model = make()
    avg = ema.StateDictEMA(model, 0.5)
    moved(model).save_pretrained(tmp_path)
    avg.update()
    torch.save(avg.state_dict(), tmp_path / "ema.pt")
    found = ema.read_checkpoint(tmp_path, make())
    assert (found.format, found.step, found.decay) == ("ema", 1, 0.5)
    assert_same([found.weights, found.raw], [snapshot(avg.module()), snapshot(model)])
    (tmp_path / "ema.pt").rename(tmp_path / "model_ema.bin")
    with pytest.raises(ValueError, match=r"model_ema\.bin in it seems to hold an average"):
        ema.read_checkpoint(tmp_path, make())
    assert_same(ema.read_checkpoint(tmp_path, make(), format="plain").raw, snapshot(model))


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("options", [{}, {"use_dora": True, "modules_to_save": ["ln_f"]}])
def test_adapters(tmp_path, options, safe):
    base = gpt2()
    model = moved(lora(base, **options))
    model.save_pretrained(tmp_path, safe_serialization=safe)
    for name in ("default", "mine"):
        found = ema.read_checkpoint(tmp_path, lora(base, name, **options))
        assert_same(found.raw, {k.replace("default", name): v for k, v in snapshot(model).items()})
    with pytest.raises(ValueError, match="adapter has lora_alpha=8, but the model has 4"):
        ema.read_checkpoint(tmp_path, lora(base, lora_alpha=4, **options))
    with pytest.raises(ValueError, match=r"lack .*h\.1\.attn"):
        ema.read_checkpoint(tmp_path, lora(gpt2(2), **options))
    with pytest.raises(ValueError, match="is a PEFT adapter"):
        ema.read_checkpoint(tmp_path, base)


def test_a_diffusers_average(tmp_path):
    def unet():
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        return diffusers.UNet2DModel(block_out_channels=[8], norm_num_groups=2, **blocks)

    model = unet()
    peer = diffusers.EMAModel(
        model.parameters(), 0.9, model_cls=type(model), model_config=model.config
    )
    for _ in range(3):
        peer.step(moved(model).parameters())
    peer.save_pretrained(tmp_path / "unet_ema")
    model.save_pretrained(tmp_path / "unet", safe_serialization=False, max_shard_size="20KB")
    assert_same(ema.read_checkpoint(tmp_path / "unet", unet()).raw, snapshot(model))
    peer.copy_to(model.parameters())
    found = ema.read_checkpoint(tmp_path / "unet_ema", unet())
    assert_same(list(vars(found).values()), [snapshot(model), None, 3, 0.9, "diffusers"])
    (file,) = (tmp_path / "unet_ema").glob("*.safetensors")
    assert ema.read_checkpoint(file, unet()).format == "diffusers"
    with pytest.raises(ValueError, match="unet_ema in it seems to hold an average; give that path"):
        ema.read_checkpoint(tmp_path, model)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("../outside.safetensors", "points outside its folder"),
        ("{tmp}/outside.safetensors", "points outside its folder"),
        ("absent.safetensors", r"names absent\.safetensors, which the folder lacks"),
        ("empty.safetensors", r"empty\.safetensors lacks 0\.weight"),
        ("cut.safetensors", r"cut\.safetensors is cut short"),
        ("link.safetensors", None),  # as in Hugging Face's cache
    ],
)
def test_an_index(tmp_path, place, message):
    (folder := tmp_path / "folder").mkdir()
    save_file(weights := snapshot(net()), outside := tmp_path / "outside.safetensors")
    save_file({}, folder / "empty.safetensors")
    (folder / "cut.safetensors").write_bytes(outside.read_bytes()[:-8])
    (folder / "link.safetensors").symlink_to(outside)
    index = {"weight_map": dict.fromkeys(weights, place.format(tmp=tmp_path))}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if message is None:
        assert_same(ema.read_checkpoint(folder, net()).raw, weights)
    else:
        with pytest.raises(ValueError, match=message):
            ema.read_checkpoint(folder, net())


def test_a_folder_with_a_model_and_an_adapter(tmp_path):
    for name in ("model", "adapter_model"):
        save_file(snapshot(net()), tmp_path / f"{name}.safetensors")
    with pytest.raises(ValueError, match=r"several models \(adapter_model\.safetensors, model\."):
        ema.read_checkpoint(tmp_path, net())
