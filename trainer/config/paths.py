"""Where the built-in configs and the user's modules are found."""

import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, and beside it in a checkout.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def put_last(*folders: str) -> None:
    """`python -m` puts the working directory first, where a user's tasks.py would replace ours."""
    for folder in (Path(folder).resolve() for folder in folders):
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
        sys.path.append(str(folder))
