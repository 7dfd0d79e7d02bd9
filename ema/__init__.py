"""Weight averaging for PyTorch, in any training loop.

>>> import torch, ema
>>> model = torch.nn.Linear(1, 1, bias=False)
>>> _ = model.weight.data.fill_(0.0)
>>> avg = ema.StateDictEMA(model, decay=[0.5, 0.75])
>>> _ = model.weight.data.fill_(1.0)  # an optimizer step
>>> avg.update()
>>> with avg.applied("ema-0.75"):
...     model.weight.item()
0.25
>>> model.weight.item()
1.0
"""

from ema import compat, pickles, posthoc
from ema.average import Average
from ema.checkpoints.for_model import Checkpoint, read_checkpoint
from ema.checks import ShapeError
from ema.engine.naming import unwrapped_state_dict
from ema.posthoc.auto import Auto
from ema.posthoc.checkpoints import average_checkpoints
from ema.registry import Capabilities, capabilities, create, register
from ema.schedules import (
    Constant,
    Cosine,
    Debiased,
    HalfLife,
    InversePower,
    Linear,
    Power,
    Ramp,
    Uniform,
    Warmup,
)
from ema.strategies import (
    OptimizerEMA,
    ParameterListEMA,
    RolloutEMA,
    StateDictEMA,
)

pickles.register_version_1_modules()

__all__ = [
    "Auto",
    "Average",
    "Capabilities",
    "Checkpoint",
    "Constant",
    "Cosine",
    "Debiased",
    "HalfLife",
    "InversePower",
    "Linear",
    "OptimizerEMA",
    "ParameterListEMA",
    "Power",
    "Ramp",
    "RolloutEMA",
    "ShapeError",
    "StateDictEMA",
    "Uniform",
    "Warmup",
    "average_checkpoints",
    "capabilities",
    "compat",
    "create",
    "posthoc",
    "read_checkpoint",
    "register",
    "unwrapped_state_dict",
]
