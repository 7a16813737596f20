"""Score a policy on several simulators, and list the clips whose verdicts differ."""

import argparse

from protomotions_eval.cli.settings import add_score_flags, overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("policy", metavar="POLICY", help="as for score")
    parser.add_argument(
        "--sims", default="mujoco,warp", metavar="A,B", help="from mujoco, warp, isaaclab (default: %(default)s)"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="folder for the differences and each result")
    add_score_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from protomotions_eval.reporting.terminal import console
    from protomotions_eval.workflows.sim2sim import print_sim_to_sim, sim_to_sim

    settings = {"sims": arguments.sims} | overrides(arguments)
    print_sim_to_sim(
        sim_to_sim(arguments.policy, out=arguments.out, config=arguments.config, progress=True, **settings)
    )
    console().print(f"Results are in {arguments.out}")
