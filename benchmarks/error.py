"""Predicted errors against true ones, for averages rebuilt from snapshots and from checkpoints.

Three models train under three learning-rate schedules, and track every target live. Each target is
then rebuilt from all that was saved, and again with parts of it deleted. The optional argument is
the folder of Fashion-MNIST's IDX files; the default is that of Debian's dataset-fashion-mnist.
"""

import math
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import ema
from benchmarks.posthoc import FASHION_MNIST, distance
from benchmarks.timing import print_header, print_row
from ema.files import save_tensors
from tasks import Context
from tasks.classification import Classification
from tasks.models.vision import cnn, mlp

STEPS, EVERY = 3000, 150
TARGETS: dict[str, Any] = ema.schedules.by_name(
    [0.9, 0.97, 0.99, 0.995, 0.998, 0.999, 0.9997, *map(ema.Power, (0.01, 0.02, 0.035, 0.15, 0.25))]
)
RATES: dict[str, Callable[[int], float]] = {
    "constant": lambda step: 1,
    "cosine": lambda step: (1 + math.cos(math.pi * step / STEPS)) / 2,
    "step": lambda step: 0.1 ** ((step >= 0.5 * STEPS) + (step >= 0.82 * STEPS)),
}
KEPT: dict[str, Callable[[int], bool]] = {  # of the 20 saves
    "all": lambda index: True,
    "every fourth": lambda index: index % 4 == 0,
    "the later half": lambda index: index > 10,
    "the last three": lambda index: index > 17,
    "a gap": lambda index: not 12 < index < 19,
}
Recipe = tuple[nn.Module, torch.optim.Optimizer, Iterator[Tensor]]


class Case(NamedTuple):
    predicted: float
    true: float


class CharacterModel(nn.Module):
    def __init__(self, width: int = 48, context: int = 24) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, width), nn.Embedding(context, width)
        layer = nn.TransformerEncoderLayer(
            width, 2, 2 * width, 0, batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, 128)

    def forward(self, text: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(text.shape[1])
        return self.head(self.layers(self.tokens(text) + self.places.weight, mask, is_causal=True))


def transformer(root: str) -> Recipe:
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
    model, windows = CharacterModel(), text.unfold(0, 25, 1)
    batches = (windows[torch.randint(len(windows), (16,))] for _ in range(STEPS))
    losses = (cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:]) for batch in batches)
    return model, torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=0.1), losses


def classifier(make: Callable[[], nn.Module], optimizer: Any, root: str) -> Recipe:
    task, model = Classification("fashion_mnist", root), make()
    task.setup(model, Context(torch.device("cpu"), seed=0, batch_size=32))
    losses: Any = (task.loss(model, batch) for batch in task.batches())
    return model, optimizer(model.parameters()), losses


RECIPES: dict[str, Callable[[str], Recipe]] = {
    "MLP": partial(classifier, partial(mlp, 784, 10, 64), partial(torch.optim.AdamW, lr=1e-3)),
    "CNN": partial(
        classifier,
        partial(cnn, (1, 28, 28), 10, 8),
        partial(torch.optim.SGD, lr=0.02, momentum=0.9, weight_decay=5e-4),
    ),
    "transformer": transformer,
}


def train(recipe: Recipe, rate: Callable[[int], float], folder: Path) -> None:
    """Leaves snapshots, checkpoints, and the true weights."""
    model, optimizer, losses = recipe
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    live = ema.StateDictEMA(model, TARGETS)
    recorder = ema.posthoc.Recorder(model, folder / "snapshots", EVERY)
    (folder / "checkpoints").mkdir(parents=True)
    for step, loss in zip(range(1, STEPS + 1), losses, strict=False):
        loss.backward()
        for advance in (optimizer.step, optimizer.zero_grad, schedule.step):
            advance()
        live.update()
        recorder.update()
        if step % EVERY == 0:
            save_tensors(folder / f"checkpoints/step-{step}.safetensors", model.state_dict(), {})
    truth = {name: live.weights(name) for name in TARGETS} | {"raw": model.state_dict()}
    torch.save(truth, folder / "truth.pt")


def cases(folder: Path, source: str, kept: Callable[[int], bool]) -> Iterator[Case]:
    truth = torch.load(folder / "truth.pt")
    with tempfile.TemporaryDirectory() as part:
        for path in (folder / source).iterdir():
            if not path.stem.startswith("step-") or kept(int(path.stem[5:]) // EVERY):
                Path(part, path.name).symlink_to(path)
        rebuild: Any = ema.posthoc.reconstruct if source == "snapshots" else ema.average_checkpoints
        for name, schedule in TARGETS.items():
            rebuilt = rebuild(part, schedule)
            error = distance(rebuilt.weights, truth[name]) / distance(truth["raw"], truth[name])
            yield Case(rebuilt.error, error)


def report(label: tuple[str, ...], found: list[Case]) -> bool:
    """Prints a row, and returns whether it keeps the three bounds."""
    ratios = [case.predicted / case.true for case in found if case.true > 0.01]
    flagged = [case.true for case in found if case.predicted > ema.posthoc.MAX_ERROR]
    passed = [case.true for case in found if case.predicted <= ema.posthoc.MAX_ERROR]
    worst, mildest = max(passed, default=0), min(flagged, default=math.inf)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print_row(*label, len(found), spread, f"{worst:.3f}" if passed else "none", f"{mildest:.3f}")
    return worst <= 0.15 and min(ratios) > 1 / 4 and mildest >= 0.02


def main() -> None:
    warnings.simplefilter("ignore")
    root = sys.argv[1] if sys.argv[1:] else FASHION_MNIST
    groups: dict[tuple[str, str], list[Case]] = defaultdict(list)
    for model, rate in product(RECIPES, RATES):
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            train(RECIPES[model](root), RATES[rate], Path(folder))
            for source, kept in product(("snapshots", "checkpoints"), KEPT):
                label = f"{model}, {rate}" if kept == "all" else f"all nine, with {kept}"
                groups[source, label] += cases(Path(folder), source, KEPT[kept])
    columns = "predicted over true", "largest error not flagged", "smallest error flagged"
    print_header("from", "runs", "cases", *columns)
    order = sorted(groups, key=lambda label: (label[0] != "snapshots", label[1].startswith("all")))
    met = [report(label, groups[label]) for label in order]
    sys.exit(0 if all(met) else "a bound is broken")


if __name__ == "__main__":
    main()
