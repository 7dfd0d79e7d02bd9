"""Under torchrun: saves three checkpoints, in shards along different axes and whole."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

if __name__ == "__main__":
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    for step, placement in enumerate([Shard(0), Replicate(), Shard(-1)], start=1):
        whole = {"big": torch.randn(701, 403), "one": torch.randn(1), "small": torch.randn(3, 5)}
        shards = {name: distribute_tensor(t, mesh, [placement]) for name, t in whole.items()}
        dcp.save(shards, checkpoint_id=f"sharded-{step}")
        if dist.get_rank() == 0:
            torch.save(whole, f"whole-{step}.pt")
    dist.barrier()
    dist.destroy_process_group()
