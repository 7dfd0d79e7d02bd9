"""What the checks under DeepSpeed share."""

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

BF16 = {"bf16": {"enabled": True}}
BUCKETS = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}


def config(stage, half=False, zero=None, **others):
    """Under ZeRO-3 the biases stay gathered, and the weights do not."""
    zero = {"stage": stage, "stage3_param_persistence_threshold": 8} | BUCKETS | (zero or {})
    zero["stage3_gather_16bit_weights_on_model_save"] = True
    return {"zero_optimization": zero} | (BF16 if half else {}) | others


class Model(nn.Module):
    """It has tied and frozen weights, a buffer, and sizes that two ranks do not divide."""

    def __init__(self):
        super().__init__()
        self.embed, self.frozen = nn.Embedding(7, 5), nn.Linear(5, 5).requires_grad_(False)
        self.body = nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Dropout(0.1), nn.Linear(9, 5))
        self.head, self.scale = nn.Linear(5, 7, bias=False), nn.Parameter(torch.ones(1))
        self.head.weight, self.temperature = self.embed.weight, 1.0
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, tokens):
        self.calls += self.training
        hidden = self.body(self.frozen(self.embed(tokens)))
        return self.head(hidden * self.scale).float() / self.temperature

    def first_scale(self):
        return self.scale[:1]


def make_engine(settings, seed=0):
    torch.manual_seed(seed)
    model = Model()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW([{"params": trained[:3]}, {"params": trained[3:]}], lr=0.1)
    settings = {"train_micro_batch_size_per_gpu": 4} | settings
    return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[:2]


def micro_step(engine, seed, factor=1.0):
    torch.manual_seed(2 * seed + dist.get_rank())
    tokens = torch.randint(7, [4])
    engine.backward(factor * nn.functional.cross_entropy(engine(tokens), tokens.flip(0)))
    engine.step()


def masters(model):
    """Whole, through DeepSpeed's own accessor."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    found = {name: deepspeed.utils.safe_get_full_fp32_param(p) for name, p in trained.items()}
    return {name: (trained[name] if t is None else t).detach().clone() for name, t in found.items()}


def working(model):
    """The whole weights that the model computes with."""
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}


class ClosedForm:
    """The average of decay `d` after n steps is d^n w_0 + (1 - d) sum d^(n - k) w_k."""

    def __init__(self, model):
        self.model, self.history = model, [masters(model)]

    def record(self):
        self.history.append(masters(self.model))

    def check(self, weights, decay, **tolerance):
        steps = len(self.history) - 1
        shares = [decay**steps, *((1 - decay) * decay ** (steps - k) for k in range(1, steps + 1))]
        pairs = list(zip(shares, self.history, strict=True))
        expected = {n: sum(share * w[n].double() for share, w in pairs) for n in self.history[0]}
        found = {name: weights[name].double() for name in expected}
        assert_close(found, expected, **tolerance or {"rtol": 0, "atol": 1e-6})
