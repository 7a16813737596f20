"""The command line. Each command is a thin module that imports the product only when it runs."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from motion_lib.errors import InputError

_MODULES = {module.name: import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)}
_COMMANDS = {name: module for name, module in _MODULES.items() if hasattr(module, "run")}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="protomotions-eval", description="Evaluate humanoid motion trackers.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    try:
        arguments = parser.parse_args(argv)
        _COMMANDS[arguments.command].run(arguments)
    except InputError as error:
        return _fail(str(error), status=2)
    except OSError as error:
        return _fail(str(error), status=1)
    except KeyboardInterrupt:
        return _fail("interrupted; earlier results are untouched", status=130)
    return 0


def _fail(message: str, status: int) -> int:
    print("error:", message, file=sys.stderr)
    return status
