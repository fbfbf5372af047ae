"""The `yolo9000` command. Its modules import the library only when they run, so help is instant."""

import errno
import io
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout

from yolo9000.cli import (
    audit,
    check,
    classify,
    convert,
    detect,
    evaluate,
    export,
    info,
    select,
    train,
    tree,
)
from yolo9000.cli.arguments import Parser, add_command
from yolo9000.cli.runtime import prepare_backend, print_warnings_once
from yolo9000.errors import InputError, TrainingError
from yolo9000.files import ignore_broken_pipe
from yolo9000.output_locks import lock_outputs
from yolo9000.passwords import redact_addresses

COMMANDS = {
    "train": train,
    "detect": detect,
    "classify": classify,
    "evaluate": evaluate,
    "check": check,
    "audit": audit,
    "select": select,
    "convert": convert,
    "tree": tree,
    "export": export,
    "info": info,
}
DONE, FAILED, BAD_INPUT = 0, 1, 2
_NO_SPACE_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def build_parser() -> Parser:
    parser = Parser(
        prog="yolo9000", description="An object detector that learns from the labels you have."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        module.add_arguments(add_command(commands, name, module.__doc__))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may not fit the locale
    with (
        ignore_broken_pipe(sys.stdout or io.StringIO()) as out,
        ignore_broken_pipe(sys.stderr or io.StringIO()) as errors,
        redirect_stdout(out),
        redirect_stderr(errors),
        print_warnings_once(),
        lock_outputs() as claims,
    ):
        status = _run_command(arguments)
        for conflict in claims.conflicts:
            print(f"error: {conflict}", file=sys.stderr)
        return status or (BAD_INPUT if claims.conflicts else DONE)


def _run_command(arguments: Sequence[str] | None) -> int:
    try:
        options = vars(build_parser().parse_args(arguments))
        command = COMMANDS[options.pop("command")]
        if getattr(command, "NEEDS_BACKEND", True):
            prepare_backend()
        command.run(**options)
    except (InputError, TrainingError, OSError) as error:
        print(f"error: {_describe_error(error)}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Interrupted.", file=sys.stderr)
        return FAILED
    return DONE


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in _NO_SPACE_CODES:
        return f"Cannot write the results: {error.strerror}. Check the free space on the disk."
    return redact_addresses(str(error))
