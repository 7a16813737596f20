"""Time the evaluator, and compare it with the physics alone."""

import argparse
import json
from dataclasses import asdict

from protomotions_eval.cli.settings import add_score_flags, overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "policy", nargs="?", metavar="POLICY", help="as for score (default: the demo's tracker and clips)"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    add_score_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from protomotions_eval.workflows.bench import bench

    found = bench(arguments.policy, config=arguments.config, **overrides(arguments))
    if arguments.json:
        print(json.dumps(asdict(found), indent=2))
        return
    print(
        f"{found.num_envs:,} envs on {found.engine}, {found.device}\n"
        f"Every env scored  {found.env_steps_per_second:,.0f} env-steps/s, {found.step_ms:.2f} ms a step\n"
        f"Bare physics      {found.physics_step_ms:.2f} ms a step; we run at {found.physics_ratio:.0%} of its speed\n"
        f"Whole evaluation  {found.evaluation_env_steps_per_second:,.0f} env-steps/s, "
        f"{found.useful_share:.1%} of steps useful\n"
        f"Peak memory       {found.peak_memory_gb:.2f} GB"
    )
