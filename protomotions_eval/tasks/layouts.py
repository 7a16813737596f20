"""The scene of every episode of a run, drawn before the first one begins."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from motion_lib.errors import InputError
from motion_lib.library import ClipInfo
from protomotions_eval.runtime.kernels import floats, ints
from protomotions_eval.tasks.camera import SceneState, draw_light
from protomotions_eval.tasks.config import TaskTrial
from protomotions_eval.tasks.protocol import episode_digest, episode_seed
from protomotions_eval.tasks.task import Stage, Task


class EpisodeLayouts:
    """`seeds`, and `scenes` on the device, have an entry for each episode, by trial and then repeat, as jobs do."""

    def __init__(self, task: Task, trials: Sequence[TaskTrial], episodes: int, device: torch.device) -> None:
        self.task, self.trials, self.episodes = task, trials, episodes
        self.seeds, stages, lights = [], [], []
        for trial in trials:
            for repeat in range(episodes):
                self.seeds.append(seed := episode_seed(task.name, trial.seed, repeat))
                stages.append(stage := Stage(task.scene, trial.mode, seed))
                lights.append(draw_light(trial.mode.lighting[repeat % len(trial.mode.lighting)], stage))
        self._draws = [stage.draws for stage in stages]

        shape = len(stages), len(task.scene.props)
        places = np.reshape([stage.places for stage in stages], (*shape, 3))
        half_turns = np.reshape([stage.headings for stage in stages], (*shape, 1)) / 2
        if not (np.isfinite(places).all() and np.isfinite(half_turns).all()):
            raise InputError(f"task {task.name} puts a prop at a place that is not finite; fix its scene")
        self.scenes = SceneState(
            prop_pos=floats(places, device),
            prop_quat=floats(np.cos(half_turns) * [1, 0, 0, 0] + np.sin(half_turns) * [0, 0, 0, 1], device),
            looks=ints([stage.looks for stage in stages], device),
            floor=ints([stage.floor for stage in stages], device),
            light=floats(lights, device),
            balanced=torch.tensor([draws.get("lighting") == "side" for draws in self._draws], device=device),
        )

    def clip(self, job: int) -> ClipInfo:
        """Returns the name and hash under which a result lists the episode."""
        trial, repeat = divmod(job, self.episodes)
        name, seed = self.task.name, self.trials[trial].seed
        return ClipInfo(f"{name}-seed{seed}-{repeat:05}", episode_digest(name, seed, repeat), None, ())

    def draws(self, job: int) -> dict[str, float | str]:
        return self._draws[job]

    def conditions(self, jobs: np.ndarray) -> dict[str, np.ndarray]:
        """Returns what these episodes drew, by name. One that made no such draw has NaN or the empty string."""
        rows = [self._draws[job] for job in jobs]
        blanks: dict[str, Any] = {name: "" if isinstance(row[name], str) else np.nan for row in rows for name in row}
        return {name: np.array([row.get(name, blank) for row in rows]) for name, blank in blanks.items()}
