"""What a task asks of the run."""

from dataclasses import dataclass
from typing import Any, NoReturn


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a task asks of the run, as its attribute `needs`, from construction on.

    A run that cannot give it is refused before training.

    Example:
        >>> Needs(phases=("discriminator", "generator"), averaged_part="generator").teacher
        False
    """

    teacher: bool = False
    """`context.teacher`, which computes with the first average."""
    reference: bool = False
    """`context.reference`, which computes with the weights of step 0."""
    acting: bool = False
    """A strategy whose first average acts, so that `context.acting()` applies it."""
    trained: bool = False
    """A model that does not start from random weights."""
    phases: tuple[str, ...] = ()
    """The names of submodules that each have an optimizer, in the order of their turns in a step.
    With none, one optimizer trains the whole model.
    """
    averaged_part: str = ""
    """The name of the one submodule that is averaged and exported, if not the whole model."""
    steps_per_update: int = 1
    """The averages update after this many steps, such as those of one rollout, and their decays are
    for one update.
    """

    def __post_init__(self) -> None:
        if isinstance(self.phases, str) or len(set(self.phases)) < len(self.phases):
            raise ValueError(f"phases is {self.phases!r}; give a tuple of different names")
        if not isinstance(self.averaged_part, str):
            raise ValueError(f"averaged_part is {self.averaged_part!r}; give one name, or drop it")
        if self.steps_per_update < 1:
            raise ValueError(f"steps_per_update is {self.steps_per_update}; use 1 or more")


class Undeclared:
    """Stands in the context for a model that the task has not asked for."""

    def __init__(self, name: str) -> None:
        self._fix = f"the task uses context.{name}; give its class needs = tasks.Needs({name}=True)"

    def __repr__(self) -> str:
        return "<not asked for>"

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(self._fix)

    def __getattr__(self, _: str) -> NoReturn:
        raise AttributeError(vars(self).get("_fix"))
