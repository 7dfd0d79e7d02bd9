"""The entry point. Hydra and torch are imported only when needed, so help and errors are quick."""

import importlib
import os
import sys
import traceback

from trainer.cli.help import page
from trainer.config.paths import put_last
from trainer.errors import Interrupted, UserError, masked

COMMANDS = ("average", "compare", "doctor", "evaluate", "export", "posthoc", "resume")


def main() -> None:
    put_last(os.curdir)  # before any further import, which a user's file could shadow
    arguments = sys.argv[1:]
    try:
        if {"-h", "--help"} & set(arguments) and arguments[0] not in COMMANDS:
            print(page())
        else:
            _run(arguments)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (UserError, OSError) as error:
        sys.exit(masked(f"error: {error}"))
    except Interrupted as stop:
        sys.exit(128 + stop.signal)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception:
        if masked(report := traceback.format_exc()) == report:
            raise
        sys.exit(masked(report))


def _run(arguments: list[str]) -> None:
    """A command, or else a training run."""
    from trainer import console
    from trainer.parallel import ranks

    succeeded = False
    try:
        if arguments and (command := arguments[0]) in COMMANDS:
            if command != "resume" and ranks.WORLD_SIZE > 1:
                raise UserError(f"{command} runs in one process; start it without torchrun")
            with console.short_warnings():
                importlib.import_module(f"trainer.cli.{command}").main(arguments[1:])
        else:
            from trainer.cli import launch

            launch.main(arguments)
        succeeded = True
    finally:
        ranks.leave(together=succeeded)


if __name__ == "__main__":
    main()
