"""Reading and ranking logged metrics."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

Curves = dict[str, dict[int, float]]
_ROW_KEYS = {"step", "weights", "split"}


def parse_row(line: bytes) -> dict[str, Any] | None:
    """A line of metrics.jsonl; None if it is cut short or otherwise damaged."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    if not isinstance(row, dict) or not row.keys() >= _ROW_KEYS:
        return None
    return {key: math.nan if value is None else value for key, value in row.items()}


def figures(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in _ROW_KEYS}


def curves(rows: Iterable[Mapping[str, Any]], split: str, metric: str) -> Curves:
    """One metric of metrics.jsonl, by weights and step."""
    found: Curves = defaultdict(dict)
    for row in rows:
        if row["split"] == split and metric in row:
            found[row["weights"]][row["step"]] = row[metric]
    return dict(found)


def end_of(weights: str, step: int, summary: Mapping[str, Any]) -> int:
    """The last step that weights hold. A search's winner is logged at the run's last step."""
    return summary.get("auto_step", step) if weights == "auto" else step


def cost(value: Any, direction: str) -> float:
    """Lower is better, and a diverged score is worst."""
    if value is None or math.isnan(value):
        return math.inf
    return value if direction == "min" else -value


def select(values: Mapping[str, Any], direction: str) -> str:
    """The best name. A tie goes to the first, so raw wins unless an average is better."""
    return min(values, key=lambda name: cost(values[name], direction))
