"""Times mjlab's evaluation step, and prints {envs: ms} as its last line.

mjlab pins another MuJoCo Warp, so `against_mjlab.py` starts this in mjlab's own environment.
A step is what mjlab's `evaluate.py` does on one: the policy, `env.step` and its five metrics. That script's
bookkeeping and its two waits for the GPU are left out, which favours mjlab.
"""

import argparse
import json
import time
from collections.abc import Callable

import mjlab.tasks  # noqa: F401
import onnx
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks.registry import load_env_cfg
from mjlab.tasks.tracking.mdp import metrics
from mjlab.utils.torch import configure_torch_backends
from torch.nn import functional

WARM_UP_STEPS = 16


def load_actor(path: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """The normaliser and ELU network of an mjlab export, as the torch layers that rsl_rl runs."""
    graph = onnx.load(path).graph
    stored = {it.name: torch.tensor(onnx.numpy_helper.to_array(it), device="cuda:0") for it in graph.initializer}
    (mean,), (std,), *layers = (
        [stored[name] for name in node.input[1:]] for node in graph.node if node.op_type in ("Sub", "Div", "Gemm")
    )

    def actor(observation: torch.Tensor) -> torch.Tensor:
        hidden = (observation - mean) / std
        for layer in layers[:-1]:
            hidden = functional.elu(functional.linear(hidden, *layer))
        return functional.linear(hidden, *layers[-1])

    return actor


def time_step(policy: Callable[[torch.Tensor], torch.Tensor], clip: str, num_envs: int, steps: int) -> float:
    config = load_env_cfg("Mjlab-Tracking-Flat-Unitree-G1")
    config.commands["motion"].motion_file = clip
    config.commands["motion"].sampling_mode = "start"
    config.events.pop("push_robot")
    config.scene.num_envs = num_envs
    env = ManagerBasedRlEnv(config, device="cuda:0")
    motion = env.command_manager.get_term("motion")
    end_effectors = config.terminations["ee_body_pos"].params["body_names"]

    observations, _ = env.reset()
    for step in range(steps):
        if step == WARM_UP_STEPS:
            torch.cuda.synchronize()
            started = time.perf_counter()
        with torch.no_grad():
            action = policy(observations["actor"])
        observations, *_ = env.step(action)
        metrics.compute_mpkpe(motion)
        metrics.compute_root_relative_mpkpe(motion)
        metrics.compute_joint_velocity_error(motion)
        metrics.compute_ee_position_error(motion, end_effectors)
        metrics.compute_ee_orientation_error(motion, end_effectors)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    if (env.episode_length_buf == steps).float().mean() < 0.9:
        raise SystemExit("the policy does not track the clip in mjlab, so this would time resets")
    env.close()
    return 1000 * seconds / (steps - WARM_UP_STEPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", help="an mjlab ONNX export")
    parser.add_argument("clip", help="mjlab npz")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--num-envs", type=int, nargs="+", required=True)
    arguments = parser.parse_args()
    configure_torch_backends()
    policy = load_actor(arguments.policy)
    print(json.dumps({envs: time_step(policy, arguments.clip, envs, arguments.steps) for envs in arguments.num_envs}))


if __name__ == "__main__":
    main()
