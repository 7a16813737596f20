"""The whole loop on `touch`: the expert plays, a small LeRobot ACT learns from it, and `task`'s scorer judges it.

The policy, its processors, its loss and its files are LeRobot's. To fit in a few minutes of one GPU, the frames stay
in that GPU's memory instead of going through a LeRobotDataset and `lerobot-train`.
"""

import argparse
import math
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.factory import make_pre_post_processors

from protomotions_eval.evaluator.provenance import device_name
from protomotions_eval.integrations.lerobot import ACTION, IMAGE, STATE
from protomotions_eval.results.result import Result
from protomotions_eval.results.statistics import wilson_interval
from protomotions_eval.runtime.graph import shared_stream
from protomotions_eval.runtime.kernels import floats, ints
from protomotions_eval.tasks.config import TaskConfig, TaskTrial
from protomotions_eval.tasks.runner import Episode
from protomotions_eval.workflows.task import TaskScorer, score_task

MODES = "base_test", "execution", "vision", "semantic"
CHUNK_STEPS, FRAME_STRIDE = 20, 10
DEMONSTRATION_SEED = 1  # Scored episodes have seed 0, so none of them is a demonstration.


class Frames(NamedTuple):
    images: torch.Tensor
    """uint8 [frames, 3, height, width]"""
    states: torch.Tensor
    chunks: torch.Tensor
    """[frames, CHUNK_STEPS, 40], the actions from that frame on."""
    is_pad: torch.Tensor
    """bool [frames, CHUNK_STEPS], set past the episode's end."""


def demonstrate(arguments: argparse.Namespace) -> tuple[Frames, Result]:
    ended: list[Episode] = []
    settings = {"episodes": arguments.demonstrations, "seed": DEMONSTRATION_SEED, "image_size": arguments.image_size}
    result = score_task("touch", "expert", on_episode=ended.append, device=arguments.device, **settings)
    episodes = sorted((episode for episode in ended if episode.success), key=lambda episode: episode.job)
    columns = []
    for episode in episodes:
        starts = np.arange(0, len(episode.actions), FRAME_STRIDE)
        steps, last = starts[:, None] + np.arange(CHUNK_STEPS), len(episode.actions) - 1
        seen = np.full(len(starts), episode.job), episode.qpos[starts], episode.states[starts]
        columns.append((*seen, episode.actions[steps.clip(max=last)], steps > last))
    jobs, qpos, states, chunks, is_pad = map(np.concatenate, zip(*columns, strict=True))
    runner, device = episodes[0].runner, episodes[0].runner.camera.device
    with shared_stream(device):
        images = runner.camera.draw(floats(qpos, device), runner.layouts.scenes.rows(ints(jobs, device)))
    rest = (torch.from_numpy(column).to(device) for column in (states, chunks, is_pad))
    return Frames(images.permute(0, 3, 1, 2), *rest), result


def train(frames: Frames, arguments: argparse.Namespace, folder: Path) -> None:
    torch.manual_seed(0)
    device = frames.images.device
    config = ACTConfig(
        input_features={
            IMAGE: PolicyFeature(FeatureType.VISUAL, tuple(frames.images.shape[1:])),
            STATE: PolicyFeature(FeatureType.STATE, tuple(frames.states.shape[1:])),
        },
        output_features={ACTION: PolicyFeature(FeatureType.ACTION, tuple(frames.chunks.shape[2:]))},
        chunk_size=CHUNK_STEPS,
        n_action_steps=CHUNK_STEPS,
        dim_model=256,
        dim_feedforward=1024,
        n_encoder_layers=2,
        pre_norm=True,
        use_vae=False,
        dropout=0.0,
        pretrained_backbone_weights=None,
        push_to_hub=False,
        device=str(device),
    )
    pixels = frames.images[:: math.ceil(len(frames.images) / 1000)] / 255
    samples = {
        IMAGE: pixels.movedim(1, 3).reshape(-1, 3, 1, 1),
        STATE: frames.states,
        ACTION: frames.chunks[~frames.is_pad],
    }
    # The floor keeps a number that the expert never changes from being blown up into noise.
    stats = {key: {"mean": it.mean(0), "std": it.std(0).clamp(min=1e-4)} for key, it in samples.items()}
    policy = ACTPolicy(config).to(device).train()
    preprocess, postprocess = make_pre_post_processors(config, dataset_stats=stats)
    optimizer = torch.optim.AdamW(policy.parameters(), weight_decay=1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 3e-4, arguments.steps, pct_start=0.1, cycle_momentum=False
    )
    for step in range(arguments.steps):
        rows = torch.randint(len(frames.images), (arguments.batch,), device=device)
        batch = Frames(*(column[rows] for column in frames))
        batch = preprocess(
            {IMAGE: batch.images / 255, STATE: batch.states, ACTION: batch.chunks, "action_is_pad": batch.is_pad}
        )
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss, _ = policy(batch)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % math.ceil(arguments.steps / 10) == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    for part in (policy, preprocess, postprocess):
        part.save_pretrained(folder)


def score(folder: Path, arguments: argparse.Namespace) -> dict[str, Result]:
    results = {}
    for blind, modes in ((False, MODES), (True, MODES[:1])):
        config = TaskConfig(task="touch", episodes=arguments.episodes, device=arguments.device, blind=blind)
        scorer = TaskScorer(config, [TaskTrial(mode=mode) for mode in modes])
        for mode, result in zip(modes, scorer.score_trials(scorer.load(folder), scorer.trials), strict=True):
            results[f"{mode}, blanked camera" if blind else mode] = result
    return results


def row(name: str, result: Result) -> str:
    failures = result.episodes.primary.failure
    low, high = wilson_interval(result.success_rate, len(failures))
    cells = f"{result.success_rate:.1%}", f"{low:.1%} to {high:.1%}", len(failures), (failures == "fall").sum()
    return f"| {name} | " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the checkpoint")
    parser.add_argument("--demonstrations", type=int, default=4096)
    parser.add_argument("--image-size", type=int, default=96)
    parser.add_argument("--steps", type=int, default=3000, help="of training")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--episodes", type=int, default=512, help="scored in each mode")
    parser.add_argument("--device")
    arguments, times = parser.parse_args(), [time.perf_counter()]

    frames, expert = demonstrate(arguments)
    times.append(time.perf_counter())
    print(f"{len(frames.images):,} frames in {times[-1] - times[-2]:.0f} s on {device_name(frames.images.device)}")
    train(frames, arguments, arguments.out / "pretrained_model")
    times.append(time.perf_counter())
    print(f"trained in {times[-1] - times[-2]:.0f} s")
    results = score(arguments.out, arguments)
    repeatable = results["base_test"].provenance["repeatable"]
    print(f"scored in {time.perf_counter() - times[-1]:.0f} s; repeatable: {repeatable}")
    print("| Mode | Success | 95% interval | Episodes | Falls |\n|---|---|---|---|---|")
    for name, result in (results | {"the expert's demonstrations": expert}).items():
        print(row(name, result))


if __name__ == "__main__":
    main()
