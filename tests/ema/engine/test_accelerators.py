"""What only an accelerator would show, on stand-ins for one."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ema

aten = torch.ops.aten


class LikeMps(TorchDispatchMode):
    """The meta device, which now has no float64 and cannot cast in a copy. It holds only ones."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            assert kwargs.get("dtype", args[0].dtype) == args[0].dtype != torch.float64
            if not args[0].is_cpu:
                return torch.ones(args[0].shape, dtype=args[0].dtype)
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        if len({tensor.device for tensor in tensors}) > 1:
            assert len({tensor.dtype for tensor in tensors}) == 1, func
        result = func(*args, **kwargs)
        made = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        assert not any(not t.is_cpu and t.dtype == torch.float64 for t in made), func
        return result


def test_float64_averages_on_the_host_of_a_model_on_mps(monkeypatch):
    model = nn.Sequential(nn.Linear(4, 3000), nn.Linear(3000, 2)).to("meta")
    monkeypatch.setattr(torch.Tensor, "is_meta", False)  # or its weights would be waited for
    monkeypatch.setattr("ema.engine.tracking.identity", id)  # they all have the address 0
    monkeypatch.setattr("ema.average.identity", id)
    with LikeMps():
        average = ema.StateDictEMA(model, [0.5, 0.9], device="cpu", dtype=torch.float64)
        average.update()
        assert average.distance() == 0
        average.load_state_dict(average.state_dict())
        with average.applied():
            pass
        average.copy_to()
        assert all((weight == 1).all() for weight in average.weights().values())


@pytest.mark.parametrize("make", [ema.OptimizerEMA, lambda _, model: ema.StateDictEMA(model)])
def test_an_update_inside_a_cuda_graph_is_refused(monkeypatch, make):
    optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters())
    average = make(optimizer, model)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match=r"CUDA graph; .* update\(\) after each replay"):
        optimizer.step()
        average.update()
    assert average.step == 0
