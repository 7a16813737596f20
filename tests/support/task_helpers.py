"""Small camera policies."""

from collections import defaultdict

import numpy as np
import torch

import protomotions_eval as pe
from protomotions_eval.tasks import protocol
from protomotions_eval.tasks.policy import ChunkPolicy
from protomotions_eval.tasks.task import Embodiment, load_task
from protomotions_eval.workflows.task import score_task

START = Embodiment().start_qpos


class Playing(ChunkPolicy):
    """Plays one motion in every episode, and then holds its last frame."""

    uses_camera = False

    def __init__(self, qpos, steps=20, advance=None):
        held = np.vstack([qpos, qpos[-1:]])
        self.actions, self.steps, self.advance = protocol.encode_actions(pe.g1(), held), steps, advance or steps
        self.ages = {}

    def reset(self, slots, seeds):
        self.ages |= dict.fromkeys(slots, 0)

    def predict(self, sight):
        frames = np.add.outer([self.ages[slot] for slot in sight.slots], np.arange(self.steps))
        self.ages |= {slot: self.ages[slot] + self.advance for slot in sight.slots}
        return torch.from_numpy(self.actions.take(frames, axis=0, mode="clip"))


def standing():
    return Playing(START[None])


class Watching(ChunkPolicy):
    """The expert, with a wrist that every pixel moves a little. It keeps what it saw and said, by episode seed."""

    privileged = repeatable = True

    def __init__(self, task):
        task = load_task(task)
        self.expert, self.seeds, self.batches = task.expert(task), {}, []
        self.seen, self.states, self.said = (defaultdict(list) for _ in range(3))

    def reset(self, slots, seeds):
        self.seeds |= dict(zip(slots, seeds, strict=True))

    def predict(self, sight):
        chunk = self.expert.predict(sight)
        chunk[..., 37] += (sight.images.sum(dim=(1, 2, 3)).cpu()[:, None] % 1000) * 1e-5
        self.batches.append(len(sight.slots))
        for row, slot in enumerate(sight.slots):
            for kept, values in ((self.seen, sight.images), (self.states, sight.state), (self.said, chunk)):
                kept[self.seeds[slot]].append(values[row].cpu().numpy())
        return chunk


def episodes_of(task, policy, **settings):
    """The result, and its episodes in the order of its rows."""
    episodes = []
    result = score_task(task, policy, on_episode=episodes.append, **{"sim": "mujoco", "image_size": 16} | settings)
    return result, sorted(episodes, key=lambda episode: episode.job)


# HumanoidArena's joint order: its joint i is MuJoCo's joint ORDER[i].
ORDER = [0, 6, 12, 1, 7, 13, 2, 8, 14, 3, 9, 15, 22, 4, 10, 16, 23, 5, 11, 17, 24, 18, 25, 19, 26, 20, 27, 21, 28]
