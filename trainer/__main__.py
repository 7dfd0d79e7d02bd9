"""The entry point. It imports torch only once a job starts, so help and errors are quick."""

import importlib
import os
import sys
import traceback

from trainer.cli.help import page
from trainer.config.paths import put_last
from trainer.errors import Interrupted, UserError, masked

COMMANDS = ("average", "compare", "doctor", "evaluate", "export", "posthoc", "resume")


def main() -> None:
    put_last(os.curdir)
    arguments, succeeded = sys.argv[1:], False
    try:
        if arguments and arguments[0] in COMMANDS:
            if (
                arguments[0] != "resume"
                and importlib.import_module("trainer.parallel.ranks").WORLD_SIZE > 1
            ):
                raise UserError(f"{arguments[0]} runs in one process; start it without torchrun")
            with importlib.import_module("trainer.console").short_warnings():
                importlib.import_module(f"trainer.cli.{arguments[0]}").main(arguments[1:])
        elif {"-h", "--help"} & set(arguments):
            print(page())
        else:
            importlib.import_module("trainer.cli.launch").main(arguments)
        succeeded = True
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
    finally:
        if ranks := sys.modules.get("trainer.parallel.ranks"):
            ranks.leave(together=succeeded)


if __name__ == "__main__":
    main()
