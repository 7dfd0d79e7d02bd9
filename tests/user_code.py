"""A user's own code, with the mistakes that people make."""

import torch
from torch import nn

import ema
import tasks
from tasks.classification import Classification
from tasks.gan import GAN
from tasks.language import Language
from tasks.models.denoisers import ResidualMLP
from tasks.models.language import lora
from tasks.semi_supervised import SemiSupervised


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


class Scripted(Classification):
    """Its validation loss is the next of `scores` after every ten batches."""

    def __init__(self, scores, **settings):
        super().__init__(**settings)
        self.scores = scores

    def evaluate(self, model, split):
        return {"loss": self.scores[self.position // 10 - 1]}


def pictures(low):
    pixels = torch.rand(40, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(pixels + low, torch.arange(40) % 2)


def rescaled_lora(mark_reloadable, **settings):
    model = lora(mark_reloadable=mark_reloadable, **settings)
    model.transformer.wpe.weight.data *= 2
    return model.float()


def for_the_head(model, **options):
    return torch.optim.AdamW(model[-1].parameters(), **options)


class Diary:
    """A logger that writes down its calls. It draws random numbers, and may fail."""

    def __init__(self, folder, weights, fails_at=None):
        self.file, self.fails_at = folder / f"{weights}.diary", fails_at

    def scalars(self, step, values):
        if step == self.fails_at:
            raise ConnectionError("the server is away")
        torch.rand(1)
        self.write(step, *values)

    def picture(self, step, name, image):
        self.write(step, name, image.size)

    def close(self, status):
        self.write(status)

    def write(self, *words):
        with self.file.open("a") as file:
            print(*words, file=file)


def from_pretrained(input_shape, width, depth):
    """Passes for a trained model."""
    return ResidualMLP(input_shape, width, depth)


def brightness(pictures):
    return pictures.mean((1, 2, 3))


class Critic(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(64, 1), nn.Sigmoid())


class Mislabelled(SemiSupervised):
    """Every picture that should have lost its label has the label 0."""

    def setup(self, model, context):
        super().setup(model, context)
        self.pool.tensors[1].zero_()


class Anchored(Classification):
    needs = tasks.Needs(teacher=True, reference=True)

    def evaluate(self, model, split):
        models = {
            "own": model,
            "teacher": self.context.teacher,
            "reference": self.context.reference,
        }
        outputs = {name: each(torch.ones(1, 1, 8, 8)).sum() for name, each in models.items()}
        return super().evaluate(model, split) | outputs


class Forgetful(Classification):
    def loss(self, model, batch):
        return (model(batch[0]) - self.context.teacher(batch[0])).square().mean()


class Stumbling(GAN):
    """One batch of each phase gives no number."""

    def loss(self, model, batch):
        return super().loss(model, batch) * (torch.nan if self.position in (3, 7) else 1)


class Curriculum(Classification):
    needs = ("sleep",)


class Centred(nn.Linear):
    """It has a running mean of its own, which differs between ranks."""

    def __init__(self, in_features, num_classes, **_):
        super().__init__(in_features, num_classes)
        self.register_buffer("centre", torch.zeros(in_features))

    def forward(self, pictures):
        if self.training:
            self.centre.lerp_(pictures.flatten(1).mean(0), 0.5)
        return super().forward(pictures.flatten(1) - self.centre)


class Confused(GAN):
    def loss(self, model, batch):
        return self.model.generator(torch.ones(1, self.latent)).sum()


class Bypassing(GAN):
    def loss(self, model, batch):
        return super().loss(self.model.get_submodule(self.phase), batch)


class WithBody(nn.Module):
    """Its body comes in eval mode, as one from `from_pretrained` does."""

    def __init__(self, affine=True):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)).eval()
        self.neck = nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2, affine=affine))
        self.head = nn.Linear(32, 10)

    def forward(self, pictures):
        return self.head(self.neck(self.body(pictures)).flatten(1))


def gated(token=None, other=None, refuse=False):
    if refuse or "hf_s3cr3t" not in f"{token} {other}":
        raise ValueError(f"no access with {token}")
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


class Tally:
    count = 0


class Counting(Classification):
    """Its state is an object."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.tally = Tally()

    def diagnostics(self):
        self.tally.count += 1
        return {"count": self.tally.count}

    def state_dict(self):
        return super().state_dict() | {"tally": self.tally}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.tally = state["tally"]


class Projecting(torch.optim.SGD):
    """It keeps an object in its state, as GaLore does."""

    def step(self):
        group = self.param_groups[0]
        tally = self.state[group["params"][0]].setdefault("tally", Tally())
        tally.count += 1
        group["lr"] = 1 / (10 + tally.count)
        super().step()


class Ragged(torch.utils.data.Dataset):
    """Sequences of 1 to 5 numbers, whose class is the sign of their sum."""

    def __init__(self, dicts=True, padded=True):
        self.dicts = dicts
        if padded:
            self.collate = self.pad

    def __len__(self):
        return 300

    def __getitem__(self, index):
        values = torch.randn(1 + index % 5, generator=torch.Generator().manual_seed(index))
        label = int(values.sum() > 0)
        return {"values": values, "label": label} if self.dicts else (values, label)

    def pad(self, samples):
        pairs = [sample.values() for sample in samples] if self.dicts else samples
        values, labels = zip(*pairs, strict=True)
        return nn.utils.rnn.pad_sequence(values, batch_first=True), torch.tensor(labels)


def partly_labelled():
    inputs = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
    labels = (inputs.sum(1) > 0).long().where(torch.arange(300) % 3 == 0, -100)
    return torch.utils.data.TensorDataset(inputs, labels)


class Summing(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(1, num_classes)

    def forward(self, inputs):
        return super().forward(inputs.sum(1, keepdim=True))


class Weighted(tasks.DatasetTask):
    """Learns only the samples of class 1, of which a batch may have none."""

    def __init__(self, workers=0, eval_batch_size=256, data=None):
        super().__init__(Ragged(), workers, eval_batch_size)

    def model_arguments(self):
        return {"num_classes": 1}

    def measure(self, model, batch):
        return {"loss": (model(batch[0]).squeeze(1) - 1).square() * batch[1]}

    def loss(self, model, batch):
        return self.measure(model, batch)["loss"].sum() / batch[1].sum().clamp(min=1)

    def batch_weight(self, batch):
        return int(batch[1].sum())


class Unfreezing(Language):
    """From step 12 on, it changes a weight of the frozen base."""

    def step_taken(self, step):
        if step >= 12:
            self.model.transformer.ln_f.bias.data.add_(0.01)
