"""Running the Trainer's own evaluation for each average, and leaving no trace of it."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ema.average import Average
from ema.integrations import trl
from ema.integrations.attributes import Attributes
from ema.posthoc.scoring import random_state

_NO_SCORE = re.compile(r"^epoch$|^num_input_tokens_seen$|_(runtime|time|per_second|mem_\w+_delta)$")


def scores(
    trainer: Any, average: Average, evaluate: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """Each metric of each average."""
    named: dict[str, Any] = {}
    for name in average.names:
        with unseen(trainer), average.applied(name):
            found = evaluate()
        for key, value in found.items():
            if not _NO_SCORE.search(key):
                named[_metric_name(key, name)] = value
    return named


def _metric_name(metric: str, average: str) -> str:
    """The Trainer minimises a metric only if its name ends in "loss"."""
    prefix, _, rest = metric.partition("_")
    return f"{prefix}_{average}_{rest}" if rest else f"{average}_{metric}"


@contextmanager
def unseen(trainer: Any) -> Iterator[None]:
    """Hides an evaluation from the callbacks and the log, and undoes its changes to the trainer."""
    handler, history = trainer.callback_handler, trainer.state.log_history
    with ExitStack() as undo:
        undo.enter_context(trl.other_weights(trainer))
        undo.callback(random_state(trainer.args.device))
        undo.callback(history.__delitem__, slice(len(history), None))
        undo.callback(setattr, handler, "callbacks", handler.callbacks)
        data = trainer.train_dataset, trainer.eval_dataset
        undo.callback(Attributes([trainer], opaque=data).put_back)  # a subclass may keep scores
        handler.callbacks, trainer.control = [], copy.copy(trainer.control)
        trainer.save_model = lambda *_, **__: None  # it would save the average as raw weights
        yield
