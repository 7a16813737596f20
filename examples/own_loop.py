"""A plain Fabric loop with protomotions-eval's evaluation in it. It needs no files and no GPU.

    python examples/own_loop.py runs/own

The learner is the simplest there is, a one-step policy gradient. It is here to be replaced by yours.
"""

import argparse
from types import SimpleNamespace

import numpy as np
import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import TensorBoardLogger
from torch import nn

import protomotions_eval as pe

NOISE = 0.3


def make_clips() -> list[pe.Clip]:
    """Half a second each: two that a standing G1 can follow, and one that it cannot."""
    ramp, clips = np.linspace(0, 1, 26) ** 2, []
    joints = pe.g1().joint_names
    moves = {"twist": 7 + joints.index("waist_yaw_joint"), "bend_elbow": 7 + joints.index("left_elbow_joint"), "fly": 2}
    for name, column in moves.items():
        qpos = np.zeros((len(ramp), 7 + len(joints)))
        qpos[:, 2:4] = 0.793, 1  # The pelvis's height, and the w of its quaternion.
        qpos[:, column] += 0.8 * ramp
        clips.append(pe.Clip(name, qpos, fps=50))
    return clips


def train_epoch(fabric: Fabric, env: pe.TrackingEnv, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    for _ in range(16):
        distribution = torch.distributions.Normal(model(env.observation.clone()), NOISE)
        action = distribution.sample()
        env.step(action)
        reward = -(env.state.joint_pos - env.state.ref_joint_pos).square().sum(dim=1)
        optimizer.zero_grad()
        fabric.backward(-(distribution.log_prob(action).sum(dim=1) * (reward - reward.mean())).mean())
        optimizer.step()

        ended = env.done.clone()
        env.motion_manager.sample(ended)  # By the weights that the last evaluation left.
        env.reset(ended)


def main(out: str, epochs: int) -> None:
    fabric = Fabric(devices=1, loggers=TensorBoardLogger(out, name="tensorboard", version=""))
    fabric.launch()
    fabric.seed_everything(fabric.global_rank)

    terms = ["command", "projected_gravity", "base_ang_vel", "joint_pos", "joint_vel"]
    contract = pe.Contract(observations=terms, action_mode="reference_residual", action_scale=0.1)
    library = pe.MotionLib(make_clips(), fps=50)
    simulator = pe.SimConfig(num_envs=16, device=str(fabric.device))
    env = pe.TrackingEnv(library, contract, simulator, seed=fabric.global_rank)
    network = nn.Sequential(nn.Linear(env.observation.shape[1], 64), nn.ELU(), nn.Linear(64, 29))
    model, optimizer = fabric.setup(network, torch.optim.Adam(network.parameters(), lr=1e-4))

    # The evaluator asks four attributes of an agent.
    policy = pe.Policy(network, contract)
    context = pe.PolicyContext(policy, env.motion_manager.episode_keys)
    agent = SimpleNamespace(env=env, motion_lib=library, policy=policy, policy_context=context)
    evaluate = pe.PeriodicEvaluation(pe.MimicEvaluator(agent, fabric, pe.EvaluatorConfig()), fabric, out)

    for epoch in range(1, epochs + 1):
        train_epoch(fabric, env, model, optimizer)
        if epoch % 2 == 0 and (result := evaluate(epoch)):
            chances = zip(library.clips, env.motion_manager.weights, strict=True)
            sampling = ", ".join(f"{clip.name} {chance:.0%}" for clip, chance in chances)
            fabric.print(f"Epoch {epoch}: success {result.success_rate:.0%}; sampling {sampling}")
    fabric.logger.finalize("finished")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", help="folder for the curves and the latest result")
    parser.add_argument("--epochs", type=int, default=10)
    main(**vars(parser.parse_args()))
