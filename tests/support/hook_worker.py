"""A real rsl_rl runner on noise. As a script it is one of two gloo ranks; test_hook.py reads what each writes."""

import copy
import json
import random
import sys
from pathlib import Path

import numpy as np
import torch
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from protomotions_eval.integrations.rsl_rl import hook_rsl_rl
from tests.support.helpers import JOINTS, rows, swaying
from tests.support.policy_writers import CONTRACT, WIDTH, runner_settings

CLIPS = [swaying(0, 15, rise=3.5), swaying(1, 7), swaying(2, 5)]


class NoiseEnv:
    """It draws from every global generator, so that training notices if one of them is disturbed."""

    num_envs, num_actions, max_episode_length, cfg = 8, JOINTS, 10, None

    def __init__(self, device="cpu"):
        self.device = device

    def get_observations(self):
        shift = random.random() + np.random.random()
        return TensorDict({"actor": shift + 3 * torch.randn(self.num_envs, WIDTH, device=self.device)}, [self.num_envs])

    def step(self, actions):
        return self.get_observations(), -actions.square().mean(1), actions.new_zeros(self.num_envs), {}


def make_runner(folder, seed=0, kind=OnPolicyRunner, device="cpu", **actor):
    for seed_with in (random.seed, np.random.seed, torch.manual_seed):
        seed_with(seed)
    return kind(NoiseEnv(device), copy.deepcopy(runner_settings(actor)), folder and str(folder), device)


def hooked(runner, clips=CLIPS, **settings):
    return hook_rsl_rl(runner, clips, **{"every": 2, "contract": CONTRACT, "sim": "mujoco", "threads": 1} | settings)


class GlooRunner(OnPolicyRunner):
    """Uses gloo, because rsl_rl's own ranks need NCCL and a GPU each. Everything else is unchanged."""

    def _configure_multi_gpu(self):
        self.is_distributed, self.gpu_world_size = True, 2
        self.gpu_global_rank = self.gpu_local_rank = rank = torch.distributed.get_rank()
        self.cfg["multi_gpu"] = {"global_rank": rank, "local_rank": rank, "world_size": 2}


if __name__ == "__main__":
    out, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.distributed.init_process_group("gloo", (out / "rendezvous").as_uri(), rank=rank, world_size=2)
    runner, handed, played = make_runner(out, rank, GlooRunner), [], set()
    hook = hooked(runner, on_weights=lambda sampling: handed.append(sampling.chances.tolist()))

    def fail_once_on_rank_1(now):
        played.add(now.episodes)
        if (rank, runner.current_learning_iteration) == (1, 2):
            raise MemoryError("out of memory")

    hook.evaluator.on_progress = fail_once_on_rank_1
    runner.learn(5)
    report = {"handed": handed, "rows": list(rows(hook.result).values())}
    (out / f"{rank}.json").write_text(json.dumps(report | {"played": sum(played)}))
    torch.distributed.destroy_process_group()
