"""What the Trainer's callback must know of TRL's trainers. It needs no import of TRL."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Where a trainer notes the step whose weights vLLM has. It sends them again only at another step.
_SENT_STEPS = ("_last_loaded_step", "_last_vllm_sync_step")


def check_reference(trainer: Any) -> None:
    """Refuse a trainer that would not use an average in `ref_model`, or would write to it."""
    args, name = trainer.args, type(trainer).__name__
    if not hasattr(trainer, "ref_model"):
        raise ValueError(f"{name} has no reference model; drop reference=True")
    if getattr(args, "beta", None) == 0:
        raise ValueError(f"{name} uses no reference model with beta=0; set beta above 0")
    for setting in ("sync_ref_model", "precompute_ref_log_probs"):
        if getattr(args, setting, False):
            raise ValueError(f"{setting}=True cannot go with an average as the reference; drop it")


@contextmanager
def other_weights(trainer: Any) -> Iterator[None]:
    """A separate engine that generates gets the model's weights anew, inside this and after it."""
    _forget_sent_weights(trainer)
    try:
        yield
    finally:
        _forget_sent_weights(trainer)


def _forget_sent_weights(trainer: Any) -> None:
    vars(trainer).update({name: -1 for name in _SENT_STEPS if name in vars(trainer)})
