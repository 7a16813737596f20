"""Small clips and policies that need no files."""

import signal

import mujoco
import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import nn

import protomotions_eval as pe

JOINTS = 29
STANDING = np.zeros(7 + JOINTS)
STANDING[2:4] = 0.785, 1
STANDING[[7, 10, 11, 13, 16, 17]] = -0.1, 0.3, -0.2, -0.1, 0.3, -0.2
STANDING[[22, 23, 25, 29, 30, 32]] = 0.35, 0.18, 0.87, 0.35, -0.18, 0.87

CONTRACT = pe.Contract(
    observations=[
        "ref_joint_pos",
        "base_ang_vel",
        "projected_gravity",
        pe.Term(name="joint_pos", history=2),
        "actions",
    ],
    action_mode="reference_residual",
    action_scale=0.1,
)
WIDTH = 4 * JOINTS + 6


def swaying(seed, steps, fps=50.0, name=None, rise=0.0):
    """A smooth motion around a standing pose. One that rises (m/s) cannot be followed."""
    rng = np.random.default_rng(seed)
    time = np.arange(steps + 1)[:, None] / fps
    wave = np.sin(time * rng.uniform(1, 4, 6 + JOINTS) + rng.uniform(0, 6, 6 + JOINTS))
    qpos = np.tile(STANDING, (steps + 1, 1))
    qpos[:, :2] += 0.03 * wave[:, :2]
    qpos[:, 2:3] += rise * time
    turn = Rotation.from_rotvec([0, 0, rng.uniform(-3, 3)]) * Rotation.from_rotvec(0.05 * wave[:, 3:6])
    qpos[:, 3:7] = turn.as_quat(scalar_first=True)
    qpos[:, 7:] += 0.1 * wave[:, 6:]
    return pe.Clip(name or f"sway{seed:02}", qpos, fps)


def mixed_clips(count=10):
    """Clips of many lengths, of which every third fails."""
    return [swaying(i, 13 + (7 * i) % 19, rise=3.5 * (i % 3 == 0)) for i in range(count)]


def seeded(make):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make()


def mlp_policy(contract=CONTRACT):
    return pe.Policy(seeded(lambda: nn.Sequential(nn.Linear(WIDTH, 50), nn.ELU(), nn.Linear(50, JOINTS))), contract)


class Recurrent(nn.Module):
    """Memory, and a per-episode latent as in MaskedMimic."""

    noise_size, context_size = 4, 20

    def __init__(self):
        super().__init__()
        self.cell, self.head, self.dropout = nn.GRUCell(WIDTH + 4, 16), nn.Linear(16, JOINTS), nn.Dropout()

    def initial_context(self, noise):
        return torch.cat([noise, noise.new_zeros(len(noise), 16)], dim=1)

    def forward(self, observation, context):
        latent, memory = context.split([4, 16], dim=1)
        memory = self.cell(torch.cat([observation, latent], dim=1), memory.contiguous())
        return self.head(self.dropout(memory)), torch.cat([latent, memory], dim=1)


def recurrent_policy():
    return pe.Policy(seeded(Recurrent), CONTRACT)


def make_evaluator(sim, clips, num_envs, policy=None, **settings):
    policy = policy or recurrent_policy()
    config = pe.ScoreConfig(sim=sim, num_envs=num_envs, **{"repeats": 1} | settings)
    env = pe.TrackingEnv(pe.MotionLib(clips, 50.0), policy.contract, config, modes=[config.mode])
    return pe.MimicEvaluator(pe.FrozenAgent(policy, env), None, config)


def rows(result):
    """Each episode's row by (clip, repeat), as text that keeps every bit."""
    columns = result.episodes.columns()
    table = zip(*(column.tolist() for column in columns.values()), strict=True)
    return {row[:2]: repr(row) for row in table}


def posed(qpos, qvel=None):
    """MuJoCo's own kinematics: the oracle for ours."""
    model = pe.g1().model
    data = mujoco.MjData(model)
    data.qpos[:] = qpos
    data.qvel[:] = 0 if qvel is None else qvel
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)
    mujoco.mj_comVel(model, data)
    return data


def array(tensor):
    return tensor.cpu().numpy().astype(np.float64)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)
