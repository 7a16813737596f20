"""Host a tracker or a LeRobot policy for `score`, `task` and HumanoidArena's client."""

import argparse
from contextlib import suppress

from motion_lib.errors import printable
from protomotions_eval.cli.settings import given


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("policy", metavar="POLICY", help="a tracker's file, or the folder of a LeRobot checkpoint")
    parser.add_argument("--host", help="default: 127.0.0.1; any but loopback needs $PROTOMOTIONS_EVAL_TOKEN")
    parser.add_argument("--port", type=int, metavar="N", help="default: 8443; 0 takes any that is free")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument("--contract", metavar="FILE|NAME", help="a tracker's contract, as for score")
    parser.add_argument("--robot", metavar="FILE", help="a tracker's robot, as for score (default: the G1)")
    parser.add_argument("--max-request-mib", type=int, metavar="N", help="larger requests are refused (default: 64)")
    parser.add_argument("--tls-cert-file", metavar="FILE", help="a PEM certificate, to speak HTTPS")
    parser.add_argument("--tls-key-file", metavar="FILE", help="its key, unless that file has it")


def run(arguments: argparse.Namespace) -> None:
    from protomotions_eval.workflows.serve import PolicyServer, ServeConfig

    server = PolicyServer(arguments.policy, **given(arguments, ServeConfig.model_fields))
    print(f"Serving {printable(arguments.policy)} at {server.url}", flush=True)
    with suppress(KeyboardInterrupt):
        server.run()
