"""The entry point: pick a command, and turn a user's mistake into a message and an exit status."""

import gc
import importlib
import os
import sys
from collections.abc import Sequence

import typer

from tapeflow.cli.ducttape import native_arguments
from tapeflow.cli.options import with_request
from tapeflow.errors import RunError, TapeflowError

# Command `mark-done` is the function `command` in mark_done.py.
COMMANDS = (
    *("init", "run", "list", "status", "show", "why", "logs", "graph", "summary", "report", "check"),
    *("invalidate", "accept", "mark-done", "cancel", "purge", "gc"),
)
# The modes of ducttape that have no native twin. They work, but the help leaves them out.
DUCTTAPE_COMMANDS = ("env", "commands", "unlock", "update", "versions", "explain")
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> None:
    # A graph is many small objects that live until the end, so frequent collections would find nothing.
    gc.set_threshold(200_000, 50, 100)
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except TapeflowError as error:
        print(error.render(), file=sys.stderr)
        sys.exit(error.exit_status)
    except BrokenPipeError:
        # Python flushes stdout once more on exit, which would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(RunError.exit_status)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(TapeflowError(f"{where}{error.strerror or error}").render(), file=sys.stderr)
        wrong_path = FileNotFoundError | FileExistsError | IsADirectoryError | NotADirectoryError | PermissionError
        sys.exit(TapeflowError.exit_status if isinstance(error, wrong_path) else RunError.exit_status)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _dispatch(arguments: list[str]) -> None:
    known = COMMANDS + DUCTTAPE_COMMANDS
    if arguments and not arguments[0].startswith("-") and arguments[0] not in known:
        arguments = native_arguments(arguments, known)
    # A command pays only for its own imports.
    chosen = [name for name in known if arguments[:1] == [name]]
    app = typer.Typer(
        callback=_describe,
        no_args_is_help=True,
        add_completion=not chosen,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in chosen or COMMANDS:
        module = importlib.import_module(f"tapeflow.cli.{name.replace('-', '_')}")
        app.command(name)(with_request(module.command))
    app(arguments, prog_name="tapeflow")


def _describe() -> None:
    """Run the bash tasks of a .tape workflow, and know what is done, what is stale and why.

    ducttape's own order, `tapeflow FILE [flags] [mode]`, works too.
    """
