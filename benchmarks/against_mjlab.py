"""Times our evaluation step and mjlab's on one GPU, in one run, with the same tracker on the same clip."""

import argparse
import json
import shlex
import subprocess
from pathlib import Path

import protomotions_eval as pe
from protomotions_eval.workflows.bench import time_evaluator
from protomotions_eval.workflows.score import Scorer


def time_mjlab(policy: str, clip: str, python: str, num_envs: list[int], steps: int) -> dict[str, float]:
    """Milliseconds a step, by env count."""
    command = [*shlex.split(python), Path(__file__).with_name("mjlab_step.py")]
    command += [policy, clip, "--steps", steps, "--num-envs", *num_envs]
    output = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def time_ours(arguments: argparse.Namespace, num_envs: int) -> pe.Benchmark:
    """Like mjlab, every env plays the clip from its start, a row a step."""
    config = pe.ScoreConfig(device="cuda", num_envs=num_envs, repeats=num_envs, max_steps=arguments.steps)
    policy, clip = pe.load_policy(arguments.policy), pe.load_motions(arguments.policy)
    return time_evaluator(Scorer(clip, config).evaluator(policy))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", help="an mjlab export with its clip inside, such as G1 Moves' B_Fence1.onnx")
    parser.add_argument("clip", help="the same clip as an mjlab npz")
    parser.add_argument("--mjlab-python", required=True, help="the command for a Python that has mjlab 1.6.1")
    parser.add_argument("--num-envs", type=int, nargs="+", default=[64, 8192])
    parser.add_argument("--steps", type=int, default=320, help="mjlab ends an episode at 500")
    arguments = parser.parse_args()

    theirs = time_mjlab(arguments.policy, arguments.clip, arguments.mjlab_python, arguments.num_envs, arguments.steps)
    print("| Envs | mjlab, ms | Ours, ms | mjlab, env-steps/s | Ours, env-steps/s | Ratio |\n|---|---|---|---|---|---|")
    for envs in arguments.num_envs:
        ours, mjlab_ms = time_ours(arguments, envs), theirs[str(envs)]
        rates = f"{1000 * envs / mjlab_ms:,.0f} | {ours.env_steps_per_second:,.0f}"
        print(f"| {envs:,} | {mjlab_ms:.2f} | {ours.step_ms:.2f} | {rates} | {mjlab_ms / ours.step_ms:.2f} |")
    print(ours.device)


if __name__ == "__main__":
    main()
