"""DeepSpeed in a user's own loop."""

import copy
import itertools
import math
import warnings
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import ema
from tests.cli import ROOT
from tests.ema.sharded.zero import (
    ClosedForm,
    Model,
    config,
    make_engine,
    masters,
    micro_step,
    working,
)
from tests.helpers import assert_same

TOKENS = torch.arange(7)
CPU_OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
CONFIGS = [
    *(config(stage, half) for stage, half in itertools.product((1, 2, 3), (False, True))),
    config(1, True, data_types={"grad_accum_dtype": "fp32"}),  # an optimizer of another class
    config(
        2, True, CPU_OFFLOAD | {"round_robin_gradients": True}, zero_force_ds_cpu_optimizer=False
    ),
    config(3, True, CPU_OFFLOAD | {"sub_group_size": 20}, zero_force_ds_cpu_optimizer=False),
    config(0),
]


class WithoutCommunication(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert "c10d" not in func.namespace
        return func(*args, **kwargs or {})


def trained(settings, steps=3, **options):
    engine, optimizer = make_engine(settings)
    average = ema.OptimizerEMA(optimizer, engine, [0.5, 0.9], **options)
    for step in range(steps):
        micro_step(engine, step)
    return engine, average


def plain(weights, like):
    (model := Model().to(like.module.head.weight.dtype).eval()).load_state_dict(weights)
    return model


def check_the_closed_form_with_accumulation(_):
    for settings in CONFIGS:
        engine, optimizer = make_engine(settings | {"gradient_accumulation_steps": 2})
        hooked, by_hand = (
            ema.OptimizerEMA(optimizer, engine, [0.5, 0.9]),
            ema.StateDictEMA(engine, 0.9),
        )
        closed = ClosedForm(engine.module)
        for step in range(8):
            micro_step(engine, step)
            if engine.was_step_applied():
                with WithoutCommunication():
                    by_hand.update()
                closed.record()
        assert hooked.step == 4
        closed.check(hooked.weights("ema-0.5"), 0.5)
        closed.check(weights := hooked.weights("ema-0.9"), 0.9)
        closed.check(by_hand.weights(), 0.9)
        assert weights.keys() == Model().state_dict().keys()
        assert_same(weights["frozen.weight"], working(engine.module)["frozen.weight"])
        raw = closed.history[-1]
        gap = math.hypot(*((weights[name] - value).norm() for name, value in raw.items()))
        size = math.hypot(*(value.norm() for value in raw.values()))
        assert hooked.distance("ema-0.9") == pytest.approx(gap / size, rel=1e-5)
        if settings["zero_optimization"]["stage"]:
            own = sum(stack[0].numel() for stack in hooked._tracker.shadows.stacks.values())
            dist.all_reduce(total := torch.tensor(own))
            assert total == sum(map(torch.numel, raw.values())) and own < 0.6 * total


def check_a_skipped_step(_):
    fp16 = {"fp16": {"enabled": True, "initial_scale_power": 4}}
    for stage in (1, 2, 3):
        accelerator = deepspeed.get_accelerator()  # it refuses float16 where that is only slow
        with mock.patch.object(accelerator, "is_fp16_supported", return_value=True):
            engine, average = trained(config(stage) | fp16, steps=1)
        before = average.state_dict()
        micro_step(engine, 1, factor=math.inf)
        assert engine.skipped_steps == 1
        assert_same(average.state_dict(), before)
        micro_step(engine, 2)
        assert average.step == 2


def check_applied_and_export(folder):
    for index, settings in enumerate(CONFIGS):
        engine, average = trained(settings)
        before, tag = (masters(engine.module), working(engine.module)), f"{index}"
        for name, in_place in (("ema-0.5", False), ("ema-0.9", True)):
            expected = plain(weights := average.weights(name), engine)
            with average.applied(name, in_place=in_place), torch.no_grad():
                engine.eval()
                assert_same(engine(TOKENS), expected(TOKENS))
                engine.save_16bit_model(folder / tag)
            dist.barrier()
            assert_same(torch.load(folder / tag / "pytorch_model.bin"), expected.state_dict())
            dist.barrier()
        assert_same((masters(engine.module), working(engine.module)), before)
        average.copy_to(other := Model(), "ema-0.9")
        assert_same(
            other.state_dict(), {n: t.to(other.state_dict()[n]) for n, t in weights.items()}
        )
        twin, _ = trained(settings)
        engine.train()
        for each in (engine, twin):
            micro_step(each, 3)
        assert_same(masters(engine.module), masters(twin.module))


def check_that_copy_to_reaches_the_master_weights(folder):
    for stage in (2, 3):
        engine, average = trained(config(stage, True))
        raw, weights = masters(engine.module), average.weights()
        average.store()
        average.copy_to(engine.module)
        engine.save_checkpoint(folder / str(stage))
        saved = get_fp32_state_dict_from_zero_checkpoint(folder / str(stage))
        assert_same(*({name: each[name] for name in raw} for each in (saved, weights)))
        with pytest.raises(RuntimeError, match="call restore"):
            average.update()
        average.restore()
        assert_same(masters(engine.module), raw)
        assert_same(working(engine.module)["scale"], raw["scale"].bfloat16())


def check_resume(folder):
    for index, settings in enumerate(CONFIGS):
        engine, average = trained(settings, dtype=torch.bfloat16 if index % 3 == 2 else None)
        engine.save_checkpoint(path := folder / str(index))
        resumed, optimizer = make_engine(settings)
        again = ema.OptimizerEMA(optimizer, resumed)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*average")
            resumed.load_checkpoint(path)
            for each in (engine, resumed):
                micro_step(each, 3)
        assert again.step == 4
        assert_same(again.state_dict(), average.state_dict())


def check_a_checkpoint_without_averages(folder):
    for stage, way in itertools.product((2, 3), ({}, {"load_module_only": True})):
        engine, average = trained(config(stage, True))
        if not way:
            average.detach()
        engine.save_checkpoint(path := folder / f"{stage}-{len(way)}")
        resumed, optimizer = make_engine(config(stage, True), seed=1)
        again = ema.OptimizerEMA(optimizer, resumed)
        with pytest.warns(UserWarning, match="holds no averages; they start from the present"):
            resumed.load_checkpoint(path, **way)
        ClosedForm(resumed.module).check(again.weights(), 0.9)


def check_states(folder):
    folder.mkdir(exist_ok=True)
    for stage in (2, 3):
        _, average = trained(config(stage))
        torch.save(average.state_dict(), folder / f"{dist.get_rank()}.pt")
        dist.barrier()
        whole, share = (torch.load(folder / f"{rank}.pt", weights_only=True) for rank in (0, 1))
        assert (whole["version"], share["version"]) == (1, 2)
        weights = average.weights()
        assert_same(
            ema.read_checkpoint(folder / "0.pt", Model()).weights["scale"], weights["scale"]
        )
        for each in (ema.StateDictEMA(Model()), *([average] if dist.get_rank() == 0 else [])):
            with pytest.raises(ValueError, match="only one rank's shards"):
                each.load_state_dict(share)
        with pytest.raises(ValueError, match="only one rank's shards"):
            ema.read_checkpoint(folder / "1.pt", Model())
        dist.barrier()
        _, other_stage = trained(config(5 - stage, True), steps=0)
        other_stage.load_state_dict(whole)
        assert_same(other_stage.weights()["embed.weight"], weights["embed.weight"])
        other_stage.load_state_dict({"ema": average.weights("ema-0.9")})
        assert_same(other_stage.weights()["scale"], average.weights("ema-0.9")["scale"])


def check_a_state_survives_as_client_state(folder):
    """Under ZeRO-2, DeepSpeed keeps only rank 0's."""
    for stage in (2, 3):
        engine, _ = make_engine(config(stage, True))
        average = ema.StateDictEMA(engine, 0.5)
        micro_step(engine, 0)
        average.update()
        engine.save_checkpoint(folder / str(stage), client_state={"ema": average.state_dict()})
        again = ema.StateDictEMA(resumed := make_engine(config(stage, True))[0])
        again.load_state_dict(resumed.load_checkpoint(folder / str(stage))[1]["ema"])
        assert_same(again.weights(), average.weights())


def check_a_mask_with_an_infinity_in_one_shard(_):
    engine, _ = make_engine(config(3, True))
    with deepspeed.zero.GatheredParameters([engine.module.frozen.bias], modifier_rank=0):
        engine.module.frozen.bias.data[-1] = -math.inf
    average = ema.StateDictEMA(engine)
    assert_same(average.weights()["frozen.bias"], working(engine.module)["frozen.bias"])


def check_stage_0_averages_the_models_own_weights(folder):
    engine, average = trained(config(0, True))
    engine.save_checkpoint(folder)
    resumed, again = trained(config(0, True), steps=0)
    resumed.load_checkpoint(folder)
    assert again.step == 3 and again.distance() > 0
    assert_same(again.state_dict(), average.state_dict())


def store_states(folder):
    """Writes the fixtures of a release: `torchrun ... zero_loop FOLDER store_states`."""
    folder.mkdir(parents=True, exist_ok=True)
    for stage in (2, 3):
        _, average = trained(config(stage, True))
        stored = {"state": average._state_in_place(), "weights": average.weights("ema-0.9")}
        torch.save(stored, folder / f"stage-{stage}-rank-{dist.get_rank()}.pt")


def check_released_states_open(_):
    for stage in (2, 3):
        file = ROOT / f"tests/fixtures/state-v2/stage-{stage}-rank-{dist.get_rank()}.pt"
        stored, (_, average) = torch.load(file), trained(config(stage, True), steps=0)
        average.load_state_dict(stored["state"])
        assert (stored["state"]["version"], average.step) == (2, 3)
        for name in ("embed.weight", "body.0.weight", "body.3.bias", "scale"):
            assert_same(average.weights("ema-0.9")[name], stored["weights"][name])


def check_a_bare_module_under_zero_2_is_averaged_whole(_):
    """So a program may go on reading it on one rank alone."""
    engine, _ = make_engine(config(2, True))
    average = ema.StateDictEMA(engine.module, 0)
    micro_step(engine, 0)
    with WithoutCommunication():
        average.update()
        saved = average.state_dict()["averages"]["ema-0"]
    assert_same(saved["embed.weight"], engine.module.embed.weight.detach().float())


def check_auto(folder):
    for stage in (2, 3):
        engine, optimizer = make_engine(config(stage, True))
        auto, history = ema.Auto(engine, optimizer, folder / str(stage), snapshot_every=2), []
        for step in range(8):
            micro_step(engine, step)
            history.append(masters(engine.module))
        mean = {name: sum(each[name] for each in history) / 8 for name in history[0]}

        def distance(model, mean=mean):
            return sum(
                (value - mean[n]).square().sum() for n, value in masters(model.module).items()
            )

        assert auto.select(distance).name == "mean"
        assert_close(masters(engine.module), mean, rtol=0, atol=0.02)
        chosen = masters(engine.module)["embed.weight"]
        assert_same(working(engine.module)["embed.weight"], chosen.bfloat16())
        auto.restore()
        assert_same(masters(engine.module), history[-1])
        engine.save_checkpoint(folder / f"run-{stage}")
        engine, optimizer = make_engine(config(stage, True))
        auto = ema.Auto(engine, optimizer, folder / str(stage), snapshot_every=2)
        engine.load_checkpoint(folder / f"run-{stage}")
        micro_step(engine, 8)
        assert auto.step == 9 and auto.select(distance).name.startswith("mean")


def check_refusals(_):
    engine, optimizer = make_engine(config(3))
    for make, message in (
        (lambda: ema.StateDictEMA(engine.module), "ZeRO-3; create the average from the engine"),
        (lambda: ema.OptimizerEMA(optimizer), "as the model, pass the engine"),
        (lambda: ema.OptimizerEMA(torch.optim.SGD([torch.ones(1)]), engine), "not the engine's"),
        (lambda: ema.StateDictEMA(engine).module(), "use view"),
        (lambda: copy.deepcopy(ema.StateDictEMA(engine)), "use state_dict"),
    ):
        with pytest.raises((ValueError, RuntimeError, TypeError), match=message):
            make()
    # DeepSpeed would compile its own operators for NVMe, so only its parsed config says so here.
    nvme = {"device": "nvme", "nvme_path": "swap"}
    for part in ("offload_param", "offload_optimizer"):
        engine._config.zero_config = type(engine._config.zero_config)(stage=3, **{part: nvme})
        with pytest.raises(ValueError, match="NVMe offload; offload to the cpu"):
            ema.OptimizerEMA(optimizer, engine)
