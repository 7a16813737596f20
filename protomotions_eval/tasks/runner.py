"""Runs a camera policy in a task's rollout, and hands out the episodes that end.

The host asks the policy for the envs whose chunks have run out, and then replays the control step until the next chunk
does. An env that takes a new job in between waits for that request, so that chunks of one length stay in step.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch

from motion_lib.errors import InputError
from protomotions_eval.env.protocol import NO_JOB
from protomotions_eval.evaluator.recorder import Recorder
from protomotions_eval.evaluator.rollout import MakeHook, Rollout, StepHook
from protomotions_eval.runtime.kernels import floats, ints
from protomotions_eval.runtime.state import State
from protomotions_eval.tasks import protocol
from protomotions_eval.tasks.camera import Camera, head_model
from protomotions_eval.tasks.config import TaskConfig
from protomotions_eval.tasks.env import TaskEnv
from protomotions_eval.tasks.layouts import EpisodeLayouts
from protomotions_eval.tasks.policy import ChunkPolicy, Sight
from protomotions_eval.tasks.protocol import encode_states
from protomotions_eval.tasks.task import Task

_MAX_VALUE = 1e6

OnEnded = Callable[[int, str, int, Callable[[], "Episode"]], None]
"""Takes a job that has ended, its failure, its steps, and a function that copies it from the device during the call."""


class ChunkPolicyRunner:
    """Shows a camera policy what the envs see, and queues its chunks. One runner serves all batches of a run.

    Attributes:
        widths: The numbers of elements that an action may have.
        width: The number that the policy's actions have, once it has given any.
        seconds: The time spent in the policy.
    """

    policy: ChunkPolicy
    _on_ended: OnEnded

    def __init__(self, layouts: EpisodeLayouts, config: TaskConfig, image_size: tuple[int, int]) -> None:
        self.layouts, self.image_size, self._config = layouts, image_size, config
        self._robot, self._device = layouts.task.embodiment.robot, layouts.scenes.floor.device
        self.latent, self.blind = config.decoder is not None, config.blind
        latent_widths = protocol.LATENT_SIZE, protocol.LATENT_SIZE + len(protocol.HANDS)
        self.widths = latent_widths if self.latent else (len(protocol.action_names(self._robot)),)
        self.width, self.seconds = 0, 0.0

    @cached_property
    def camera(self) -> Camera:
        task = self.layouts.task
        return Camera(head_model(task), task.scene, self.image_size, self._device)

    @property
    def hooks(self) -> list[MakeHook]:
        """The hooks that the evaluator of a `TaskEnv` needs."""
        return [lambda rollout: _ChunkHook(self, rollout), self._make_recorder]

    def use(self, policy: ChunkPolicy, on_ended: OnEnded) -> None:
        """Sets the policy for the next evaluation."""
        self.policy, self._on_ended, self.width, self.seconds = policy, on_ended, 0, 0.0

    def ask(self, env: TaskEnv, rows: np.ndarray, jobs: np.ndarray, slots: np.ndarray, starting: np.ndarray) -> None:
        """Gets a chunk for these rows of the env. The other arrays have an entry for each of the rows."""
        envs = ints(rows, self._device)
        sight = self._sight(env, envs, jobs, slots)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # The time of drawing must not count as the policy's.
        started = time.perf_counter()
        if starting.any():
            self.policy.reset(slots[starting].tolist(), [self.layouts.seeds[job] for job in jobs[starting]])
        chunk = torch.as_tensor(self.policy.predict(sight)).to("cpu", torch.float32).numpy(force=True)
        self.seconds += time.perf_counter() - started

        try:
            self._check(chunk, len(rows))
            chunk, frames = chunk[:, : env.queue.actions.shape[1]], None
            if not self.latent:
                before = env.queue.root_before(envs)
                before[starting, 2] = chunk[starting, 0, 2]
                frames = protocol.decode_actions(self._robot, chunk, before)
        except ValueError as error:
            raise InputError(f"{self.policy.source or 'the policy'}: {error}") from None
        env.queue.extend(envs, chunk, frames, min(chunk.shape[1], self._config.chunk_steps or chunk.shape[1]))

    def _sight(self, env: TaskEnv, envs: torch.Tensor, jobs: np.ndarray, slots: np.ndarray) -> Sight:
        qpos, qvel = env.state.qpos[envs], env.state.qvel[envs]
        state = floats(protocol.encode_states(self._robot, qpos.cpu().numpy(), qvel.cpu().numpy()), self._device)
        if self.policy.uses_camera and not self.blind:
            images = self.camera.draw(qpos, self.layouts.scenes.rows(ints(jobs, self._device)))
        else:
            images = torch.zeros(len(envs), *self.image_size, 3, dtype=torch.uint8, device=self._device)
        world = env.world(envs) if self.policy.privileged else None
        return Sight(slots.tolist(), images, state, self.layouts.task.instruction, world)

    def _check(self, chunk: np.ndarray, rows: int) -> None:
        widths = (self.width,) if self.width else self.widths
        if chunk.ndim != 3 or len(chunk) != rows or not chunk.shape[1] or chunk.shape[2] not in widths:
            other = "semantic_v3 actions need a tracker" if self.latent else "latent64 actions need --decoder"
            raise ValueError(
                f"it gave a chunk of shape {list(chunk.shape)} for {rows} envs; "
                f"expected [{rows}, steps, {' or '.join(map(str, widths))}] ({other})"
            )
        if not np.abs(chunk).max() < _MAX_VALUE:
            raise ValueError(f"its chunk holds NaN or a number beyond {_MAX_VALUE:g}; check its weights and statistics")
        self.width = chunk.shape[2]

    def _make_recorder(self, rollout: Rollout) -> Recorder:
        env = _env_of(rollout)
        return Recorder(rollout, self._report_ended, before=[env.state.qpos, env.state.qvel], capacity=env.task.steps)

    def _report_ended(self, recorder: Recorder, rollout: Rollout) -> None:
        """Each episode stays on the device, where its env's rows hold it until the env gets its next chunk."""
        env, table = _env_of(rollout), rollout.table
        ended = torch.nonzero((recorder.counts > 0) & (env.queue.due == 0)).flatten()
        if not len(ended):
            return
        jobs, lengths = recorder.labels[ended, 0, 0].cpu().numpy(), recorder.counts[ended].tolist()
        recorder.counts[ended] = 0
        (verdicts,) = table.verdicts(table.read("failure", jobs), table.read("survived", jobs)).values()
        rows, failures = ended.tolist(), verdicts.failure.tolist()

        def fetch(i: int) -> Episode:
            poses = recorder.rows[rows[i], : lengths[i]].cpu().numpy().copy()
            actions = env.queue.actions[rows[i], : lengths[i], : self.width].cpu().numpy().copy()
            qpos, qvel = np.split(poses, [env.robot.model.nq], axis=1)
            return Episode(int(jobs[i]), failures[i], qpos, qvel, actions, self)

        for i in np.flatnonzero(table.read("overflow", jobs) == 0).tolist():  # The others will be played again.
            self._on_ended(int(jobs[i]), failures[i], int(verdicts.steps[i]), partial(fetch, i))


class _ChunkHook(StepHook):
    """Asks for chunks between stretches of steps, and feeds them to the tracker during the steps."""

    def __init__(self, runner: ChunkPolicyRunner, rollout: Rollout) -> None:
        self._runner, self._envs = runner, torch.arange(rollout.env.num_envs, device=rollout.env.device)
        self._slots = torch.zeros_like(rollout.jobs)  # Each env's place in the policy's memory.

    def reset(self, rollout: Rollout) -> None:
        self._slots.copy_(self._envs)

    def before_steps(self, rollout: Rollout) -> int:
        env = _env_of(rollout)
        jobs, slots, ages, due = torch.stack([rollout.jobs, self._slots, env.state.age, env.queue.due]).cpu().numpy()
        playing = np.flatnonzero(jobs != NO_JOB)
        if (asking := playing[ages[playing] == due[playing]]).size:
            self._runner.ask(env, asking, jobs[asking], slots[asking], due[asking] == 0)
        due, limits = torch.stack([env.queue.due, rollout.episode.frame_limits]).cpu().numpy()
        return int(min((due - ages)[playing].min(), (limits - ages)[playing].max()))

    def before_step(self, rollout: Rollout) -> None:
        env = _env_of(rollout)
        if self._runner.latent:  # A decoder takes its token from the policy context.
            rollout.context.values.copy_(env.queue.actions[self._envs, env.state.age, : protocol.LATENT_SIZE])
        env.observe()

    def live_state(self) -> State:
        return {"slots": self._slots}


def _env_of(rollout: Rollout) -> TaskEnv:
    return cast(TaskEnv, rollout.env)


@dataclass(frozen=True, eq=False)
class Episode:
    """One episode of a task. Arrays have a row for each step: the robot before it, and the action that it followed.

    It holds no pictures. A picture depends on the pose and the scene alone, so they are drawn on request.
    """

    job: int
    """Its place in the run, by trial and then repeat. Episodes end in an order that depends on the env count."""
    failure: str
    """`fall`, `timeout`, `non_finite`, or the empty string."""
    qpos: np.ndarray
    qvel: np.ndarray
    actions: np.ndarray
    """float32 [steps, width], as the policy gave them."""
    runner: ChunkPolicyRunner

    @property
    def success(self) -> bool:
        return not self.failure

    @property
    def task(self) -> Task:
        return self.runner.layouts.task

    @property
    def name(self) -> str:
        """The `clip` of its row in the result."""
        return self.runner.layouts.clip(self.job).name

    @property
    def trial(self) -> int:
        return self.job // self.runner.layouts.episodes

    @property
    def seed(self) -> int:
        return self.runner.layouts.seeds[self.job]

    @property
    def draws(self) -> dict[str, float | str]:
        return self.runner.layouts.draws(self.job)

    @property
    def prop_pos(self) -> np.ndarray:
        """[props, 3], the props' positions."""
        return self.runner.layouts.scenes.prop_pos[self.job].cpu().numpy()

    @property
    def states(self) -> np.ndarray:
        """float32 [steps, 64], as a policy is given them."""
        return encode_states(self.task.embodiment.robot, self.qpos, self.qvel)

    def images(self, camera: Camera | None = None, every: int = 1) -> Iterator[np.ndarray]:
        """Yields a uint8 image [height, width, 3] for each step, by default the one that the policy was given."""
        poses = self.qpos[::every]
        if camera is None and self.runner.blind:
            yield from (np.zeros((*self.runner.image_size, 3), np.uint8) for _ in poses)
            return
        camera = camera or self.runner.camera
        for qpos in floats(poses, camera.device).split(camera.batch):
            scenes = self.runner.layouts.scenes.rows(ints([self.job] * len(qpos), camera.device))
            yield from camera.draw(qpos, scenes).cpu().numpy()
