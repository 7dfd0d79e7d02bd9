"""Libraries that are installed as extras."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import a library that only one task needs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ImportError(
            f"this needs {module}; install the extra: pip install '.[{extra}]' in ema-trainer's "
            f"folder, or pip install {module}"
        ) from None
