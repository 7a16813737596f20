"""Host a tracker or a LeRobot policy for `score`, `task` and HumanoidArena's client."""

import argparse
from contextlib import suppress

from motion_lib.errors import printable
from protomotions_eval.cli.settings import add_flags, flag_values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from protomotions_eval.workflows.config import ServeConfig

    parser.add_argument("policy", metavar="POLICY", help="a tracker's file, or the folder of a LeRobot checkpoint")
    add_flags(parser, ServeConfig, ServeConfig.model_fields)


def run(arguments: argparse.Namespace) -> None:
    from protomotions_eval.workflows.serve import PolicyServer

    server = PolicyServer(arguments.policy, **flag_values(arguments))
    print(f"Serving {printable(arguments.policy)} at {server.url}", flush=True)
    with suppress(KeyboardInterrupt):
        server.run()
