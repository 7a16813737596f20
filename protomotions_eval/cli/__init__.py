"""The command line. Each command is a thin module that imports the rest of the package only once it is chosen."""

import argparse
import atexit
import gc
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from motion_lib.errors import InputError, printable
from protomotions_eval.cli.settings import KEY_PREFIX
from protomotions_eval.utils.exits import exit_status, nothing_replaced, shortage_behind, state_on_disk
from protomotions_eval.utils.interrupts import Terminated, ctrl_c_unwrapped, stops_deferred

_MODULES = {module.name: import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)}
_COMMANDS = {name: module for name, module in _MODULES.items() if hasattr(module, "run")}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. `argv` defaults to the arguments of the process."""
    if argv is None:
        # torch and Warp make millions of objects that never die. Searching them for garbage, while they are
        # imported and again at the exit, would double the time of a short run.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    status = _run(sys.argv[1:] if argv is None else argv)
    exit_status.set(status)
    return status


def _run(argv: Sequence[str]) -> int:
    chosen = _COMMANDS.get(argv[0]) if argv else None
    state_on_disk.set(nothing_replaced)
    try:
        with ctrl_c_unwrapped(), stops_deferred(*getattr(chosen, "DEFERRED_SIGNALS", ())):
            arguments = _parse(argv)
            _COMMANDS[arguments.command].run(arguments)
    except InputError as error:
        return _fail(str(error), status=2)
    except Exception as error:
        if shortage := shortage_behind(error):
            return _fail_with_disk_state(shortage, status=1)
        if isinstance(error, OSError):
            return _fail(str(error), status=1)
        raise
    except KeyboardInterrupt:
        return _fail_with_disk_state("interrupted", status=130)
    except Terminated:
        return _fail_with_disk_state("terminated", status=143)
    return 0


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="protomotions-eval", description="Evaluate humanoid motion trackers.")
    # Looking up the version is slow, so it is done only when it is asked for.
    version = import_module("importlib.metadata").version(parser.prog) if argv and argv[0].startswith("--v") else ""
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        if name in argv[:1]:  # Generating a command's flags imports pydantic and its config.
            command.add_arguments(subparser)
    arguments, extra = parser.parse_known_args(argv)
    if extra:
        may_be_clips = getattr(arguments, KEY_PREFIX + "motions", ()) is None and not extra[0].startswith("-")
        hint = " (clips follow --motions)" if may_be_clips else ""
        commands.choices[arguments.command].error(f"unrecognized arguments: {' '.join(extra)}{hint}")
    return arguments


def _fail_with_disk_state(message: str, status: int) -> int:
    return _fail(f"{message}. {state_on_disk.get()()}", status)


def _fail(message: str, status: int) -> int:
    print("error:", printable(message), file=sys.stderr)
    return status
