"""mjlab's G1 tracking task on several clips, with episodes that start where evaluation has seen the policy fail.

    python examples/mjlab_clips.py clips/*.npz --out logs/g1_clips

mjlab's own task follows one file and has no weights to set. `ClipsCommand` adds both, and `main` feeds it.
"""

import argparse
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg
from mjlab.tasks.tracking.mdp import MotionCommand, MotionCommandCfg
from mjlab.tasks.tracking.mdp.commands import MotionLoader
from mjlab.utils.os import dump_yaml

import protomotions_eval as pe

TASK, FPS = "Mjlab-Tracking-Flat-Unitree-G1", 50


@dataclass(kw_only=True)
class ClipsCommandCfg(MotionCommandCfg):
    clips: dict[str, str]
    """Each clip's name and its npz, at 50 frames a second."""

    def build(self, env: ManagerBasedRlEnv) -> "ClipsCommand":
        return ClipsCommand(self, env)


class ClipsCommand(MotionCommand):
    """Lays the clips end to end, and draws each episode's first frame from `start_chances`."""

    def __init__(self, cfg: ClipsCommandCfg, env: ManagerBasedRlEnv) -> None:
        super().__init__(replace(cfg, motion_file=next(iter(cfg.clips.values())), sampling_mode="uniform"), env)
        clips = [MotionLoader(file, self.body_indexes, self.device) for file in cfg.clips.values()]
        for table in ("joint_pos", "joint_vel", "body_pos_w", "body_quat_w", "body_lin_vel_w", "body_ang_vel_w"):
            setattr(self.motion, table, torch.cat([getattr(clip, table) for clip in clips]))
        self.motion.time_step_total = len(self.motion.joint_pos)
        self.last_frames = torch.tensor([clip.time_step_total for clip in clips], device=self.device).cumsum(0) - 1
        self.start_chances = torch.ones(self.motion.time_step_total, device=self.device)
        self.start_chances[self.last_frames] = 0

    def take_weights(self, sampling: pe.Sampling) -> None:
        self.start_chances.copy_(torch.from_numpy(sampling.of_frames(self.cfg.clips)))

    def _uniform_sampling(self, env_ids: torch.Tensor) -> None:
        self.time_steps[env_ids] = torch.multinomial(self.start_chances, len(env_ids), replacement=True)

    def _update_command(self, env_ids: torch.Tensor | None = None) -> None:
        if env_ids is None:  # mjlab draws anew for an env that passes the end of its one clip.
            self.time_steps[torch.isin(self.time_steps, self.last_frames)] = self.motion.time_step_total
        super()._update_command(env_ids)


def main(files: list[Path], out: Path, num_envs: int, iterations: int, every: int) -> MjlabOnPolicyRunner:
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    env_cfg, agent_cfg = load_env_cfg(TASK), replace(load_rl_cfg(TASK), logger="tensorboard")
    clips = {file.stem: str(file) for file in files}
    if len(clips) < len(files):
        raise SystemExit("two clips have the same name; rename one")
    for file in files:  # mjlab plays a frame a step whatever the file's rate, and evaluation plays in real time.
        if (fps := np.load(file)["fps"].item()) != FPS:
            raise SystemExit(f"{file}: it has {fps:g} frames a second; convert it to {FPS} with mjlab's csv_to_npz")
    env_cfg.commands["motion"] = ClipsCommandCfg(**vars(env_cfg.commands["motion"]), clips=clips)
    env_cfg.scene.num_envs, env_cfg.seed = num_envs, agent_cfg.seed
    env = ManagerBasedRlEnv(env_cfg, device)
    dump_yaml(out / "params/env.yaml", asdict(env_cfg))  # For `score` and `watch`, as mjlab's train command does.
    dump_yaml(out / "params/agent.yaml", asdict(agent_cfg))
    runner = MjlabOnPolicyRunner(RslRlVecEnvWrapper(env, agent_cfg.clip_actions), asdict(agent_cfg), str(out), device)

    command = env.command_manager.get_term("motion")
    pe.hook_rsl_rl(runner, files, every=every, on_weights=command.take_weights, reweighting={"time_bins": True})
    runner.learn(iterations, init_at_random_ep_len=True)
    return runner


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs="+", help="mjlab's npz clips")
    parser.add_argument("--out", type=Path, required=True, help="the log folder")
    parser.add_argument("--num-envs", type=int, default=4096)
    parser.add_argument("--iterations", type=int, default=30_000)
    parser.add_argument("--every", type=int, default=200, help="iterations between evaluations")
    main(**vars(parser.parse_args()))
