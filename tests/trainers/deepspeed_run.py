"""Has the real DeepSpeed write tiny runs on a CPU, and load a checkpoint in its own ways.

`write FOLDER` makes a `deepspeed-NAME` for each of `RUNS`, with the save folder `run`, and with
`expected.safetensors`, which has the live engine's weights as `STEP/name`.

`load PATH OUT.safetensors` loads a save folder with `load_checkpoint` and with `zero_to_fp32`,
fails unless they agree, and writes the weights. More pairs of paths may follow.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

STEPS = (1, 2)
BF16 = {"bf16": {"enabled": True}}  # on most CPUs DeepSpeed refuses float16
RUNS = {  # the number of ranks, ZeRO's settings, and the others
    "zero0-fp32": (2, {"stage": 0}, {}),
    "zero0-bf16": (2, {"stage": 0}, BF16),
    # This one has an optimizer of another class, which pads its partitions in another way.
    "zero1-bf16": (2, {"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "zero1-fp32": (3, {"stage": 1}, {}),
    "zero2-bf16": (2, {"stage": 2, "parameter_alignment": True}, BF16),
    "zero2-fp32": (2, {"stage": 2, "round_robin_gradients": True}, {}),
    "zero3-bf16": (2, {"stage": 3, "sub_group_size": 20}, BF16),
    "zero3-fp32": (3, {"stage": 3, "stage3_param_persistence_threshold": 0}, {}),
}


class Model(nn.Module):
    """It has tied and frozen weights, buffers, and sizes that no number of ranks divides."""

    def __init__(self):
        super().__init__()
        self.embed, self.frozen = nn.Embedding(7, 5), nn.Linear(5, 5).requires_grad_(False)
        self.hidden, self.head = nn.Linear(5, 5), nn.Linear(5, 7, bias=False)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("mean", torch.zeros(5))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, tokens):
        hidden = self.hidden(self.frozen(self.embed(tokens)))
        self.mean += hidden.detach().mean(0)
        self.calls += 1
        return nn.functional.cross_entropy(self.head(hidden * self.scale).float(), tokens)


def make_engine(config, seed):
    import deepspeed

    torch.manual_seed(seed)
    model = Model()
    groups = [[model.embed.weight, model.hidden.weight], [model.hidden.bias, model.scale]]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], lr=0.1)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def live_weights(engine, masters):
    """Every rank must call this. `masters` takes the optimizer's float32 copies."""
    import deepspeed

    model = engine.module
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if masters and parameter.requires_grad:
            whole = deepspeed.utils.safe_get_full_fp32_param(parameter)
            weights[name] = whole.detach().clone().view_as(weights[name])
    return weights


def write(rank, folder, zero, others):
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero | buckets} | others
    engine, expected = make_engine(config | {"gradient_clipping": 0}, seed=0), {}
    torch.manual_seed(rank)
    for step in STEPS:
        engine.backward(engine(torch.randint(7, [4])))
        engine.step()
        engine.save_checkpoint(folder / "run")
        weights = live_weights(engine, masters=zero["stage"] > 0)
        expected |= {f"{step}/{name}": tensor for name, tensor in weights.items()}
    if rank == 0:
        save_file(expected, folder / "expected.safetensors")
        for script in folder.glob("run/*.py"):  # DeepSpeed's code, such as zero_to_fp32.py
            script.unlink()
    engine.destroy()


def load(rank, folder, out):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    config, results = saved_state(folder)["ds_config"], []
    is_zero = config["zero_optimization"]["stage"] > 0
    for way in ({"load_module_only": True}, {"load_optimizer_states": False}):
        engine = make_engine(config, seed=1)
        assert engine.load_checkpoint(folder, **way)[0]
        results.append(live_weights(engine, masters=False))
        weights = live_weights(engine, masters=is_zero)
        engine.destroy()
    if is_zero and "data_types" not in config:  # zero_to_fp32 cannot read that optimizer's files
        results.append(get_fp32_state_dict_from_zero_checkpoint(folder))
    if rank == 0:
        for result in results:
            for name, tensor in result.items():
                assert tensor.equal(weights[name].to(tensor.dtype)), f"{folder}: {name} differs"
        save_file(weights, out)


def saved_state(folder):
    tag = folder / (folder / "latest").read_text().strip()
    return torch.load(min(tag.glob("*_model_states.pt")), weights_only=False)


def on_rank(rank, ranks, store, job, calls):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would be compiled
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    deepspeed.init_distributed("gloo")
    for arguments in calls:
        job(rank, *arguments)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def launch(job, calls):
    """Each call is a number of ranks, and then the job's arguments."""
    for ranks in sorted({call[0] for call in calls}):
        own = [call[1:] for call in calls if call[0] == ranks]
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(on_rank, (ranks, f"{folder}/store", job, own), ranks)


def main(command, *arguments):
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1")
    paths = [Path(argument).absolute() for argument in arguments]
    if command == "write":
        runs = RUNS.items()
        launch(write, [(n, paths[0] / f"deepspeed-{name}", *rest) for name, (n, *rest) in runs])
    else:
        pairs = zip(paths[::2], paths[1::2], strict=True)
        launch(load, [(saved_state(path)["dp_world_size"], path, out) for path, out in pairs])


if __name__ == "__main__":
    main(*sys.argv[1:])
