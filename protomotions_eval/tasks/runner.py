"""The host's side of a task: it shows the camera policy what some envs see, and queues its answer."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from motion_lib.errors import InputError
from protomotions_eval.evaluator.config import EvaluatorConfig, Trial
from protomotions_eval.evaluator.jobs import FAILED_NON_FINITE, NO_JOB, NOT_FAILED, JobTable
from protomotions_eval.evaluator.mimic import FrozenAgent, MimicEvaluator
from protomotions_eval.evaluator.rollout import Rollout
from protomotions_eval.policies.policy import Policy, PolicyContext
from protomotions_eval.results.result import NON_FINITE_REASON, Episodes, MetricColumn, Verdicts
from protomotions_eval.runtime.kernels import floats, ints
from protomotions_eval.runtime.state import State, nested
from protomotions_eval.tasks import protocol
from protomotions_eval.tasks.camera import Camera, head_model
from protomotions_eval.tasks.config import TaskConfig
from protomotions_eval.tasks.env import APPROACH, DISTANCE, FALL, READINGS, SUCCESS, GoalChecker, TaskEnv
from protomotions_eval.tasks.layouts import EpisodeLayouts
from protomotions_eval.tasks.policy import ChunkPolicy, Sight
from protomotions_eval.tasks.protocol import LATENT_SIZE, encode_states
from protomotions_eval.tasks.task import Task, TaskMode

_MAX_VALUE = 1e6

TIMEOUT = "timeout"

# The metrics that mean something without a reference.
_OF_THE_ROBOT_ALONE = ("normalized_jerk", "high_jerk", "action_delta", "torque", "power", "foot_slip")


class ChunkPolicyRunner:
    """One serves all batches of a run.

    Attributes:
        widths: Those that an action may have.
        width: That of the policy's actions, once it has given any.
        seconds: Spent in the policy.
    """

    policy: ChunkPolicy

    def __init__(self, staging: EpisodeLayouts, config: TaskConfig, image_size: tuple[int, int]) -> None:
        self.staging, self.image_size, self._config = staging, image_size, config
        self._robot, self._device = staging.task.embodiment.robot, staging.scenery.floor.device
        self.latent, self.blind = config.decoder is not None, config.blind
        latent_widths = protocol.LATENT_SIZE, protocol.LATENT_SIZE + len(protocol.HANDS)
        self.widths = latent_widths if self.latent else (len(protocol.action_names(self._robot)),)
        self.width, self.seconds = 0, 0.0

    @cached_property
    def camera(self) -> Camera:
        task = self.staging.task
        return Camera(head_model(task), task.scene, self.image_size, self._device)

    def engage(self, policy: ChunkPolicy) -> None:
        self.policy, self.width, self.seconds = policy, 0, 0.0

    def ask(self, env: TaskEnv, rows: np.ndarray, jobs: np.ndarray, slots: np.ndarray, starting: np.ndarray) -> None:
        """Gets a chunk for these rows of the env. The other arrays describe them."""
        envs = ints(rows, self._device)
        sight = self._sight(env, envs, jobs, slots)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # The drawing is our time.
        started = time.perf_counter()
        if starting.any():
            self.policy.reset(slots[starting].tolist(), [self.staging.seeds[job] for job in jobs[starting]])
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
            images = self.camera.draw(qpos, self.staging.scenery.rows(ints(jobs, self._device)))
        else:
            images = torch.zeros(len(envs), *self.image_size, 3, dtype=torch.uint8, device=self._device)
        world = env.world(envs) if self.policy.privileged else None
        return Sight(slots.tolist(), images, state, self.staging.task.instruction, world)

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


@dataclass(frozen=True, eq=False)
class Episode:
    """Arrays have a row for each control step: the robot before the step, and the action that it then followed.

    It holds no pictures. A picture depends on the pose and the scenery alone, so they are drawn on request.
    """

    job: int
    """Its place in the run, by trial and then repeat. Episodes end in an order that depends on the env count."""
    failure: str
    """`fall`, `timeout`, `non_finite`, or the empty string."""
    qpos: np.ndarray
    qvel: np.ndarray
    actions: np.ndarray
    """float32 [steps, width], as the policy gave them."""
    pilot: "ChunkPolicyRunner"

    @property
    def success(self) -> bool:
        return not self.failure

    @property
    def task(self) -> Task:
        return self._staging.task

    @property
    def name(self) -> str:
        """The `clip` of its row in the result."""
        return self._staging.clip(self.job).name

    @property
    def trial(self) -> int:
        return self.job // self._staging.episodes

    @property
    def seed(self) -> int:
        return self._staging.seeds[self.job]

    @property
    def draws(self) -> dict[str, float | str]:
        return self._staging.draws(self.job)

    @property
    def prop_pos(self) -> np.ndarray:
        """[props, 3]"""
        return self._staging.scenery.prop_pos[self.job].cpu().numpy()

    @property
    def states(self) -> np.ndarray:
        """float32 [steps, 64], as a policy is given them."""
        return encode_states(self.task.embodiment.robot, self.qpos, self.qvel)

    def images(self, camera: Camera | None = None, every: int = 1) -> Iterator[np.ndarray]:
        """uint8 [height, width, 3] for each step. By default from the head camera, as a policy is given them."""
        poses = self.qpos[::every]
        if camera is None and self.pilot.blind:
            yield from (np.zeros((*self.pilot.image_size, 3), np.uint8) for _ in poses)
            return
        camera = camera or self.pilot.camera
        for qpos in floats(poses, camera.device).split(camera.batch):
            scenery = self._staging.scenery.rows(ints([self.job] * len(qpos), camera.device))
            yield from camera.draw(qpos, scenery).cpu().numpy()

    @property
    def _staging(self) -> EpisodeLayouts:
        return self.pilot.staging


class TaskTable(JobTable):
    def __init__(
        self,
        env: TaskEnv,
        config: EvaluatorConfig,
        trials: Sequence[Trial],
        staging: EpisodeLayouts,
        has_reference: bool,
    ) -> None:
        super().__init__(env, config, trials)
        self.staging, self._has_reference = staging, has_reference

    def verdicts(self, jobs: np.ndarray) -> Verdicts:
        """Of jobs that have ended. To the referee, one that timed out has simply played to its end."""
        failure, steps = self.read("failure", jobs)[:, 0], self.read("survived", jobs)[:, 0]
        reached = self.read("maxima", jobs)[:, self._config.metric_names.index(SUCCESS)] > 0
        cases = [failure == FAILED_NON_FINITE, failure != NOT_FAILED, ~reached]
        return Verdicts(np.select(cases, [NON_FINITE_REASON, FALL, TIMEOUT], ""), steps)

    def episodes(self, jobs: np.ndarray, rows: dict[str, np.ndarray]) -> Episodes:
        played, verdicts = super().episodes(jobs, rows), self.verdicts(jobs)
        metrics = {DISTANCE: replace(played.metrics[DISTANCE], unit="m")}
        metrics |= {name: self._kept(name, column) for name, column in played.metrics.items() if name not in READINGS}
        return replace(
            played,
            clips=[self.staging.clip(job) for job in jobs.tolist()],
            motion_ids=played.repeats,
            repeats=np.zeros_like(played.repeats),
            verdicts={self.staging.task.name: verdicts},
            metrics=metrics,
            failure_bodies=np.full(len(jobs), ""),
            conditions=self.staging.conditions(jobs) | played.conditions,
            goal_progress=np.where(verdicts.success, 1, played.metrics[APPROACH].maxima.astype(float).clip(0, 1)),
        )

    def _kept(self, name: str, column: MetricColumn) -> MetricColumn:
        if self._has_reference or name.startswith(_OF_THE_ROBOT_ALONE):
            return column
        return replace(column, counts=np.zeros_like(column.counts))


Ending = Callable[[np.ndarray, Verdicts, Callable[[int], Episode]], None]
"""Is given jobs that have just ended, their verdicts, and a way to fetch the i-th from the device while it lasts."""


class TaskRollout(Rollout):
    env: TaskEnv
    _table: TaskTable

    def __init__(
        self,
        env: TaskEnv,
        tracker: Policy,
        context: PolicyContext,
        table: TaskTable,
        config: EvaluatorConfig,
        pilot: ChunkPolicyRunner,
        on_ending: Ending,
    ) -> None:
        super().__init__(env, tracker, context, table, config)
        self._pilot, self._on_ending = pilot, on_ending

    def start(self, env_ids: torch.Tensor, jobs: torch.Tensor) -> None:
        self._slots.copy_(self._rows)
        super().start(env_ids, jobs)

    def advance(self) -> int:
        env, queue = self.env, self.env.queue
        jobs, slots, ages, due = torch.stack([self.jobs, self._slots, env.state.age, queue.due]).cpu().numpy()
        playing = np.flatnonzero(jobs != NO_JOB)
        if (asking := playing[ages[playing] == due[playing]]).size:
            self._pilot.ask(env, asking, jobs[asking], slots[asking], due[asking] == 0)
        due, limits = torch.stack([queue.due, self.episode.frame_limits]).cpu().numpy()
        steps = int(min((due - ages)[playing].min(), (limits - ages)[playing].max()))
        for _ in range(steps):
            self.step()
        if (ended := playing[queue.due.cpu().numpy()[playing] == 0]).size:
            self._report(ended, jobs[ended])
        return steps

    @property
    def repeatable(self) -> bool:
        return super().repeatable and self._umpire.call.repeatable

    def live_state(self) -> State:
        return super().live_state() | nested(umpire=self._umpire) | {"slots": self._slots, "track": self._track}

    def _allocate(self, *parts: Any) -> None:
        super()._allocate(*parts)
        env = self.env
        self._umpire = GoalChecker(env, self._meter.values[:, -len(READINGS) :], self.episode.frame_limits)
        self._rows = torch.arange(env.num_envs, device=env.device)
        self._slots = torch.zeros_like(self.jobs)  # In the policy's memory.
        # Each env's qpos and qvel at every step of its episode. The last row is for envs that are not playing.
        self._track = env.sim.qpos.new_zeros(env.num_envs, env.task.steps + 1, env.sim.model.nq + env.sim.model.nv)

    def _step(self) -> None:
        state, queue = self.env.state, self.env.queue
        self._track[self._rows, torch.where(queue.due > 0, state.age, -1)] = torch.cat([state.qpos, state.qvel], dim=1)
        if self._pilot.latent:
            self._context.values.copy_(queue.actions[self._rows, state.age, :LATENT_SIZE])
        self.env.observe()
        super()._step()

    def _measure(self) -> None:
        super()._measure()
        self._umpire.measure()

    def _restart(self) -> None:
        scenery, jobs = self._table.staging.scenery, self.jobs.clamp(min=0)
        self.env.sim.prop_pos.copy_(scenery.prop_pos[jobs])
        self.env.sim.prop_quat.copy_(scenery.prop_quat[jobs])
        super()._restart()

    def _report(self, rows: np.ndarray, jobs: np.ndarray) -> None:
        valid = self._table.read("overflow", jobs) == 0  # The others will be played again.
        rows, jobs = rows[valid], jobs[valid]
        verdicts = self._table.verdicts(jobs)

        def fetch(i: int) -> Episode:
            failure = str(verdicts.failure[i])
            steps = verdicts.steps[i] + (failure not in ("", TIMEOUT))
            track, actions = self._track[rows[i], :steps], self.env.queue.actions[rows[i], :steps, : self._pilot.width]
            qpos, qvel = np.split(track.cpu().numpy().copy(), [self.env.sim.model.nq], axis=1)
            return Episode(int(jobs[i]), failure, qpos, qvel, actions.cpu().numpy().copy(), self._pilot)

        self._on_ending(jobs, verdicts, fetch)


class _Judging(EvaluatorConfig):
    rollout_metrics: ClassVar[tuple[str, ...]] = READINGS

    mode: TaskMode


class TaskEvaluator(MimicEvaluator):
    """Its agent is the tracker. The camera policy is the pilot's."""

    table: TaskTable

    def __init__(
        self, tracker: Policy, env: TaskEnv, config: TaskConfig, pilot: ChunkPolicyRunner, on_ending: Ending
    ) -> None:
        self.pilot, self._task_env, self._on_ending = pilot, env, on_ending
        settings = {key: getattr(config, key) for key in ("mode", "seed", "max_steps", "extra_metrics", "shrink")}
        rule = {"name": env.task.name, "limits": {FALL: 0.5}}
        judging = _Judging.load(
            overrides=settings | {"criteria": [rule], "repeats": config.episodes, "start_nudge": 0, "reweighting": None}
        )
        super().__init__(FrozenAgent(tracker, env), None, judging, pilot.staging.trials)

    def _make_table(self, trials: Sequence[Trial]) -> TaskTable:
        return TaskTable(self._task_env, self.config, trials, self.pilot.staging, has_reference=not self.pilot.latent)

    def _make_rollout(self) -> TaskRollout:
        tracker, context = self.agent.policy, self.agent.policy_context
        return TaskRollout(self._task_env, tracker, context, self.table, self.config, self.pilot, self._on_ending)
