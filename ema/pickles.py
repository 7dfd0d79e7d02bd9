"""Opening averages that release 0.1.0 pickled."""

import sys

from ema.engine import bank, live, tracking


def register_old_modules() -> None:
    sys.modules.update({"ema.bank": bank, "ema.live": live, "ema.tracking": tracking})
