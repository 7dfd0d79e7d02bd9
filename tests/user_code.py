"""A user's own code, with the mistakes that people make."""

import torch
from torch import nn

import ema
from tasks.classification import Classification


class Buggy(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)
        self.width = "64" + 1


def unpacks():
    _, _ = (1,)


def wrapped(inner):
    return inner


class BuggyForward(nn.Linear):
    def __init__(self):
        super().__init__(3, 10)

    def forward(self, inputs):
        return super().forward(inputs)


def two_optimizers(parameters, **_):
    return [torch.optim.SGD(parameters, 0.1)]


class Noting(Classification):
    """Reports what `loss` last saw, and does not save it."""

    def loss(self, model, batch):
        self.label = float(batch[1][0]) + 1
        return super().loss(model, batch)

    def diagnostics(self):
        return {"label": self.label}


@ema.register("kernels")
def kernels(model, **options):
    return ema.ParameterListEMA(model, **options | {"include": ["0.weight", "4.weight"]})


ema.register("nothing")(lambda model, **options: None)


class Spoilt(ema.StateDictEMA):
    """Its average of one tensor holds a NaN."""

    def __init__(self, model, spoilt, **options):
        tensor = model.state_dict()[spoilt]
        super().__init__(model, **options)
        kept = tensor.clone()
        tensor.fill_(torch.nan)
        self.sync()
        tensor.copy_(kept)


ema.register("spoilt")(Spoilt)


class Nested(nn.Sequential):
    """Its last part has the same names as the whole."""

    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Flatten(), nn.Sequential(nn.Linear(64, 10)))


ema.register("last_part")(lambda model, **options: ema.StateDictEMA(model[2], **options))
ema.register("listed")(
    lambda model, **options: ema.ParameterListEMA(model[2].parameters(), **options)
)


class Careless(Classification):
    def diagnostics(self):
        return {"step": -1, "tensor": torch.tensor(0.5)}


def looks_up():
    return {}["missing"]


ema.register("tree")(lambda model, **options: ema.StateDictEMA(model[2].state_dict(), **options))


@ema.register("rows")
def rows(model, **options):
    return ema.StateDictEMA({"rows": model[1].weight.detach()[:5]}, **options)
