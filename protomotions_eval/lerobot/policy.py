"""LeRobot's policies as camera policies.

LeRobot keeps one action queue and one history for a whole batch, and resets them only together. Here each episode
has its own.
"""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from motion_lib.errors import InputError, blamed_on
from motion_lib.paths import user_path
from protomotions_eval.lerobot.checkpoint import Checkpoint, digest_of, find_checkpoint, open_checkpoint
from protomotions_eval.lerobot.extra import ACTION, STATE, importing_lerobot, offline
from protomotions_eval.lerobot.framing import Framing
from protomotions_eval.policies.blocks import fixed_blocks
from protomotions_eval.policies.chunks import STATE_SIZE, ChunkPolicy, Sight, check_action_width
from protomotions_eval.runtime.kernels import open_device
from protomotions_eval.runtime.rowwise import fixed_arithmetic

ROWS_PER_CALL = {"cpu": 4, "cuda": 64}
# All that these remember is in attributes of the policy object, and all their noise is from torch's global generator.
_PLAIN_TYPES = "act", "diffusion", "multi_task_dit"
_MAX_HISTORIES = 1024  # Each holds its last images on the device.


def load_lerobot(path: str | Path, device: str | torch.device | None = None) -> ChunkPolicy:
    """Opens a `pretrained_model/` folder, the folder above it, or a training run's last checkpoint.

    Args:
        device: None: the GPU if there is one.
    """
    folder, device = find_checkpoint(user_path(path)), open_device(None if device is None else str(device))
    with importing_lerobot():
        import lerobot  # noqa: F401
    with blamed_on(folder), offline(), _own_randomness(device, 0):
        try:
            checkpoint = open_checkpoint(folder, device)
            config = checkpoint.model.config
            kind = _Batched if config.type == "act" and not _looks_every_step(config) else _OneByOne
            return kind(folder, checkpoint, device)
        except InputError:
            raise
        except Exception as error:  # LeRobot and what it loads have no class in common for a bad file.
            raise InputError(
                f"LeRobot cannot run it offline ({type(error).__name__}: {' '.join(str(error).split()):.400}); "
                "check its files, or serve it from the environment that trained it"
            ) from error


class _LeRobotPolicy(ChunkPolicy):
    def __init__(self, folder: Path, checkpoint: Checkpoint, device: torch.device) -> None:
        self._checkpoint, self._device, self._framing = checkpoint, device, Framing(folder)
        self._camera, height, width = _camera(checkpoint.model.config)
        self._camera_size = self.image_size = self._framing.camera_size(height, width)
        self.source, self.digest = str(folder), digest_of(folder)

    def _batch(self, sight: Sight, rows: torch.Tensor) -> dict[str, Any]:
        images, state = (it[rows].to(self._device) for it in (sight.images, sight.state))
        seen = {self._camera: self._framing(images), STATE: state.float(), "task": [sight.instruction] * len(rows)}
        return self._checkpoint.preprocess(seen)

    def _try_out(self, rows: int) -> torch.Tensor:
        """The chunks for copies of one sight. What the model loads on first use is loaded now, while offline."""
        image = torch.randint(256, (*self._camera_size, 3), dtype=torch.uint8)
        images, state = image.expand(rows, -1, -1, -1), torch.rand(STATE_SIZE).expand(rows, -1)
        self.reset(range(rows), [0] * rows)
        return self.predict(Sight(range(rows), images, state, "Stand still."))


class _Batched(_LeRobotPolicy):
    """ACT, which has neither memory nor noise. It is always called on the same number of rows, so it rounds alike."""

    def __init__(self, folder: Path, checkpoint: Checkpoint, device: torch.device) -> None:
        super().__init__(folder, checkpoint, device)
        self._rows = ROWS_PER_CALL[device.type]
        chunks = self._try_out(self._rows)
        self.repeatable = bool((chunks == chunks[0]).all())

    def predict(self, sight: Sight) -> torch.Tensor:
        model, _, postprocess = self._checkpoint
        with fixed_arithmetic(self._device):
            chunks = [
                postprocess(model.predict_action_chunk(self._batch(sight, rows))[:, : model.config.n_action_steps])
                for rows in fixed_blocks(len(sight.slots), self._rows)
            ]
        return torch.cat(chunks)[: len(sight.slots)]


@dataclass
class _Episode:
    model: Any
    seed: int
    looks: int = 0


class _OneByOne(_LeRobotPolicy):
    """Any other policy, through LeRobot's `select_action`, with noise from the episode's seed."""

    def __init__(self, folder: Path, checkpoint: Checkpoint, device: torch.device) -> None:
        super().__init__(folder, checkpoint, device)
        config = checkpoint.model.config
        self._remembers, self._steps = _looks_every_step(config), _steps_per_look(checkpoint)
        self._episodes: dict[int, _Episode] = {}
        self.repeatable = config.type in _PLAIN_TYPES
        self.max_envs = _MAX_HISTORIES if self._remembers else None
        self._try_out(1)

    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> None:
        shared = self._checkpoint.model
        for slot, seed in zip(slots, seeds, strict=True):
            # A copy has queues of its own, and the same networks.
            model = copy.deepcopy(shared, {id(it): it for it in shared.children()}) if self._remembers else shared
            model.reset()
            self._episodes[slot] = _Episode(model, seed)

    def predict(self, sight: Sight) -> torch.Tensor:
        with fixed_arithmetic(self._device):
            return torch.stack([self._chunk(sight, row) for row in range(len(sight.slots))])

    def _chunk(self, sight: Sight, row: int) -> torch.Tensor:
        episode = self._episodes[sight.slots[row]]
        episode.looks += 1
        if not self._remembers:
            for part in self._checkpoint:
                part.reset()
        seed = int.from_bytes(hashlib.sha256(f"{episode.seed}|{episode.looks}".encode()).digest()[:4])
        with _own_randomness(self._device, seed):
            batch = self._batch(sight, torch.tensor([row]))
            outputs = [episode.model.select_action(dict(batch)) for _ in range(self._steps)]
            actions = (output[ACTION] if isinstance(output, dict) else output for output in outputs)
            return torch.cat([self._checkpoint.postprocess(action) for action in actions])


def _looks_every_step(config: Any) -> bool:
    return config.n_obs_steps > 1 or getattr(config, "temporal_ensemble_coeff", None) is not None


def _steps_per_look(checkpoint: Checkpoint) -> int:
    from lerobot.processor.relative_action_processor import RelativeActionsProcessorStep

    config = checkpoint.model.config
    if _looks_every_step(config):
        if config.type not in _PLAIN_TYPES:
            raise InputError(f"history is kept only for {', '.join(_PLAIN_TYPES)}; train {config.type} without it")
        if any(isinstance(step, RelativeActionsProcessorStep) and step.enabled for step in checkpoint.preprocess.steps):
            raise InputError("relative actions do not go with history or temporal ensembling; train without either")
        return 1
    if config.type in _PLAIN_TYPES:
        return config.n_action_steps
    return checkpoint.model.chunk_inference_spec().execution_steps  # It raises for the other kinds of memory.


def _camera(config: Any) -> tuple[str, int, int]:
    """The key, height and width of its one image. A policy with other inputs or outputs than a task's is refused."""
    inputs = {key: tuple(it.shape) for key, it in config.input_features.items() if "empty_camera" not in key}
    cameras = [key for key in config.image_features if key in inputs]
    if len(cameras) != 1 or inputs.keys() != {*cameras, STATE} or inputs[STATE] != (STATE_SIZE,):
        takes = ", ".join(f"{key} {list(shape)}" for key, shape in inputs.items())
        raise InputError(f"it takes {takes}; a task gives one image and {STATE} [{STATE_SIZE}]")
    check_action_width(config.action_feature.shape[0])
    return cameras[0], *inputs[cameras[0]][1:]


@contextmanager
def _own_randomness(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds torch's global generators, and gives them back as they were."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            generator.manual_seed(seed)
        yield
