"""The host's side of a task: it shows the camera policy what some envs see, and queues its answer."""

import time
from functools import cached_property

import numpy as np
import torch

from motion_lib.errors import InputError
from protomotions_eval.policies.chunks import ChunkPolicy, Sight
from protomotions_eval.runtime.kernels import floats, ints
from protomotions_eval.tasks import models, protocol
from protomotions_eval.tasks.camera import Camera
from protomotions_eval.tasks.config import TaskConfig
from protomotions_eval.tasks.env import TaskEnv
from protomotions_eval.tasks.staging import Staging

_MAX_VALUE = 1e6


class Pilot:
    """One serves all batches of a run.

    Attributes:
        widths: Those that an action may have.
        width: That of the policy's actions, once it has given any.
        seconds: Spent in the policy.
    """

    policy: ChunkPolicy

    def __init__(self, staging: Staging, config: TaskConfig, image_size: tuple[int, int]) -> None:
        self.staging, self.image_size, self._config = staging, image_size, config
        self._robot, self._device = staging.task.embodiment.robot, staging.scenery.floor.device
        self.latent, self.blind = config.decoder is not None, config.blind
        latent_widths = protocol.LATENT_SIZE, protocol.LATENT_SIZE + len(protocol.HANDS)
        self.widths = latent_widths if self.latent else (len(protocol.action_names(self._robot)),)
        self.width, self.seconds = 0, 0.0

    @cached_property
    def camera(self) -> Camera:
        task = self.staging.task
        return Camera(models.head_model(task), task.scene, self.image_size, self._device)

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
