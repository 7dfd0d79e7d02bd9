"""Starting a classifier from weights that know other classes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

import ema

State = dict[str, Any]


def is_of_head(own: Tensor, shape: Sequence[int], classes: int) -> bool:
    """Whether a tensor differs from this shape only by having a row for each of our classes."""
    return own.shape[:1] == (classes,) and len(shape) == own.dim() and shape[1:] == own.shape[1:]


def fitted(
    state: State, model: nn.Module, classes: int, theirs: Sequence[str], ours: Sequence[str]
) -> tuple[State, str]:
    """The weights with the model's own fresh head where they need one, and a line that says so.

    A class whose name they know keeps its row.
    """
    own = ema.unwrapped_state_dict(model)
    names = [
        name
        for name in state.keys() & own.keys()
        if isinstance(own[name], Tensor)
        and not nn.parameter.is_lazy(own[name])
        and state[name].shape != own[name].shape
        and is_of_head(own[name], state[name].shape, classes)
    ]
    if not names and _are_names(theirs) and _are_names(ours) and list(theirs) != list(ours):
        names = _last_layer(own, classes)
    if not names:
        return state, ""
    before = len(state[names[0]])
    named = len(theirs) == before and _are_names(theirs)
    rows = {row: theirs.index(name) for row, name in enumerate(ours) if named and name in theirs}
    head = {name: own[name].detach().clone() for name in names}
    for name, fresh in head.items():
        fresh[list(rows)] = state[name][list(rows.values())].to(fresh)
    said = f"New head ({', '.join(sorted(names))}) for {classes} classes; the weights had {before}"
    if rows:
        new = [repr(name) for name in ours if name not in theirs]
        said += f". Known classes keep their rows; new are {', '.join(new[:12]) or 'none'}"
    return state | head, said


def _are_names(labels: Sequence[str]) -> bool:
    """Classes that have no names are numbered, also in transformers' way."""
    return any(name not in (str(n), f"LABEL_{n}") for n, name in enumerate(labels))


def _last_layer(own: State, classes: int) -> list[str]:
    rows = [n for n, t in own.items() if isinstance(t, Tensor) and t.shape[:1] == (classes,)]
    return [name for name in rows if name.rpartition(".")[0] == rows[-1].rpartition(".")[0]]
