"""Our state in the form that it has inside a parameter group. docs/formats.md describes it.

torch's distributed state dicts keep only an optimizer's slots and groups. They also flatten what
they keep, drop empty dicts, and load into a template of the present state. So everything but the
tensors is one string, and the averages go by position.
"""

import json
from collections.abc import Mapping
from typing import Any


def pack(state: Mapping[str, Any]) -> dict[str, Any]:
    header = {key: value for key, value in state.items() if key not in ("averages", "copied")}
    return {"ema_header": json.dumps(header), "averages": list(state["averages"].values())}


def as_template(packed: Mapping[str, Any]) -> dict[str, Any]:
    """It unpacks to nothing, unless a saved state is loaded over it."""
    return {**packed, "ema_header": ""}


def unpack(packed: Any) -> dict[str, Any] | None:
    """The state, or None if `packed` is anything else."""
    if not isinstance(packed, Mapping) or not packed.get("ema_header"):
        return None
    header = json.loads(packed["ema_header"])
    names = list(header["schedules"])
    if len(packed["averages"]) < len(names):
        raise ValueError(
            f"the state has {', '.join(names)}; create the average with as many decays"
        )
    return header | {"averages": dict(zip(names, packed["averages"], strict=False)), "copied": {}}
