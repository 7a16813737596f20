"""The server's request handlers, which map request bodies to replies. They must be called one at a time."""

import json
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence

import torch

from motion_lib.errors import InputError
from protomotions_eval.env.robot_env import check_contract
from protomotions_eval.env.terms import TERMS
from protomotions_eval.integrations.remote import ProtocolError, arena, batched
from protomotions_eval.integrations.remote.batched import CameraDescription, Tensors, TrackerDescription, float_rows
from protomotions_eval.model.robot import Robot
from protomotions_eval.policies.policy import Policy
from protomotions_eval.runtime.rowwise import ROWS_PER_CALL, fixed_arithmetic, fixed_blocks
from protomotions_eval.tasks.policy import ChunkPolicy, Sight

Handler = Callable[[bytes, str], bytes | str]
"""Maps a request's body and its client's session id to the reply: `str` for JSON, or `bytes` for tensors."""

_ARENA_SESSION = "HumanoidArena"
_MAX_INSTRUCTION_BYTES = 2**16


class PolicyService(ABC):
    """Answers both protocols for one policy. In HumanoidArena's protocol, all clients share one episode."""

    description: TrackerDescription | CameraDescription
    _queued_actions: deque[list[float]] | None = None  # It is None until HumanoidArena's first episode starts.

    def handlers(self) -> dict[str, Handler]:
        """Returns the handler of each route."""
        return {
            batched.DESCRIBE: lambda body, session: self.description.model_dump_json(),
            arena.RESET: self._arena_reset,
            arena.INFER: self._arena_infer,
        }

    @abstractmethod
    def _start_arena_episode(self, seed: int) -> None: ...

    @abstractmethod
    def _arena_chunk(self, request: arena.InferRequest) -> torch.Tensor:
        """Returns the episode's next actions as [steps, width]."""

    def _arena_reset(self, body: bytes, session: str) -> str:
        self._start_arena_episode((arena.ResetRequest.parse(body).seed or 0) & 0xFFFFFFFF)
        self._queued_actions = deque()
        return json.dumps({"ok": True})

    def _arena_infer(self, body: bytes, session: str) -> str:
        request = arena.InferRequest.parse(body)
        if self._queued_actions is None:
            self._start_arena_episode(0)
            self._queued_actions = deque()
        if request.return_chunk:
            chunk = self._arena_chunk(request).tolist()
            return json.dumps({"action": chunk[0], "action_chunk": chunk, "chunk_size": len(chunk)})
        if not self._queued_actions:
            self._queued_actions.extend(self._arena_chunk(request).tolist())
        return json.dumps({"action": self._queued_actions.popleft()})


class TrackerService(PolicyService):
    """Serves a tracker. It uses the evaluator's batch size for the device, so that the rounding is the same."""

    description: TrackerDescription

    def __init__(self, policy: Policy, robot: Robot, device: torch.device, max_request_bytes: int) -> None:
        check_contract(policy.contract, robot)
        if own := [term.name for term in policy.contract.terms if term.function is not None]:
            raise InputError(f"its observation term {own[0]!r} is a Python function, which a client cannot be sent")
        self._policy, self._device = policy.to(device).eval(), device
        widths = (
            block.history * len(term.elements or range(TERMS[term.name].width(robot)))
            for block in policy.contract.observations
            for term in block.members
        )
        self.description = TrackerDescription(
            digest=policy.digest(),
            max_request_bytes=max_request_bytes,
            contract=policy.contract,
            observation_size=sum(widths),
            action_size=len(robot.joint_names),
            context_size=policy.context_size,
            noise_size=policy.noise_size,
        )
        self._inputs = float_rows(observation=self.description.observation_size, context=policy.context_size)
        self._context = torch.zeros(1, policy.context_size)
        try:
            self._act({"observation": torch.zeros(1, self.description.observation_size), "context": self._context})
        except RuntimeError as error:
            raise InputError(
                f"it fails on the {self.description.observation_size} numbers that its contract describes: "
                f"{str(error).splitlines()[0]}; correct the contract"
            ) from error

    def handlers(self) -> dict[str, Handler]:
        noise = float_rows(noise=self._policy.noise_size)
        return super().handlers() | {
            batched.ACT: lambda body, session: batched.encode(self._act(batched.decode(body, self._inputs))),
            batched.INITIAL_CONTEXT: lambda body, session: batched.encode(self._initial(batched.decode(body, noise))),
        }

    def _act(self, request: Tensors) -> Tensors:
        action, context = self._in_blocks(self._policy, request["observation"], request["context"])
        return {"action": action, "context": context}

    def _initial(self, request: Tensors) -> Tensors:
        if not self._policy.context_size:
            return {"context": torch.zeros(len(request["noise"]), 0)}
        return {"context": self._in_blocks(lambda noise: [self._policy.initial_context(noise)], request["noise"])[0]}

    def _in_blocks(self, function: Callable[..., Sequence[torch.Tensor]], *inputs: torch.Tensor) -> list[torch.Tensor]:
        with fixed_arithmetic(self._device):
            blocks = fixed_blocks(len(inputs[0]), ROWS_PER_CALL[self._device.type])
            results = [function(*(tensor[rows].to(self._device) for tensor in inputs)) for rows in blocks]
        return [torch.cat(parts)[: len(inputs[0])].float() for parts in zip(*results, strict=True)]

    def _start_arena_episode(self, seed: int) -> None:
        noise = torch.randn(1, self._policy.noise_size, generator=torch.Generator().manual_seed(seed))
        self._context = self._initial({"noise": noise})["context"]

    def _arena_chunk(self, request: arena.InferRequest) -> torch.Tensor:
        inputs = {"observation": torch.tensor([request.observation.state]), "context": self._context}
        action, self._context = self._act(batched.checked(inputs, self._inputs)).values()
        return action


class CameraService(PolicyService):
    """Serves a camera policy. Each episode has a slot; if none is free, the least recently used one is reassigned."""

    description: CameraDescription

    def __init__(self, policy: ChunkPolicy, max_request_bytes: int) -> None:
        if policy.privileged:
            raise InputError(f"{policy.source or 'the policy'} reads the simulator's true state, which no client sends")
        self._policy, self._layout = policy, batched.predict_layout(policy.image_size)
        self._slots: OrderedDict[tuple[str, int], int] = OrderedDict()
        self.description = CameraDescription(
            digest=policy.digest,
            max_request_bytes=max_request_bytes,
            image_size=policy.image_size,
            max_envs=policy.max_envs or batched.MAX_ROWS,
            repeatable=policy.repeatable,
        )

    def handlers(self) -> dict[str, Handler]:
        return super().handlers() | {batched.RESET: self._batched_reset, batched.PREDICT: self._batched_predict}

    def _batched_reset(self, body: bytes, session: str) -> bytes:
        request = batched.decode(body, batched.RESET_LAYOUT)
        self._reset(session, request["slots"].tolist(), request["seeds"].tolist())
        return batched.encode({})

    def _batched_predict(self, body: bytes, session: str) -> bytes:
        return batched.encode({"chunk": self._predict(session, batched.decode(body, self._layout))})

    def _start_arena_episode(self, seed: int) -> None:
        self._reset(_ARENA_SESSION, [0], [seed])

    def _arena_chunk(self, request: arena.InferRequest) -> torch.Tensor:
        if request.observation.images.front is None:
            raise ProtocolError("observation.images.front is missing")
        inputs = {
            "slots": torch.zeros(1, dtype=torch.int64),
            "images": request.observation.images.front.pixels()[None],
            "state": torch.tensor([request.observation.state]),
            "instruction": batched.text_tensor(request.task or ""),
        }
        return self._predict(_ARENA_SESSION, batched.checked(inputs, self._layout))[0]

    def _reset(self, session: str, slots: list[int], seeds: list[int]) -> None:
        self._check_distinct(slots)
        keys = [(session, slot) for slot in slots]
        for key in filter(self._slots.__contains__, keys):
            self._slots.move_to_end(key)
        for key in keys:
            if key not in self._slots:
                is_full = len(self._slots) == self.description.max_envs
                self._slots[key] = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
        self._policy.reset([self._slots[key] for key in keys], seeds)

    def _predict(self, session: str, request: Tensors) -> torch.Tensor:
        slots = request["slots"].tolist()
        self._check_distinct(slots)
        if len(request["instruction"]) > _MAX_INSTRUCTION_BYTES:  # The policy would tokenize it once for each row.
            raise ProtocolError(f"an instruction may hold {_MAX_INSTRUCTION_BYTES >> 10} KiB")
        for slot in slots:
            if (session, slot) not in self._slots:
                raise ProtocolError(f"slot {slot} has no episode: it was never reset, or another client took it", 409)
            self._slots.move_to_end((session, slot))
        own_slots, text = [self._slots[session, slot] for slot in slots], batched.tensor_text(request["instruction"])
        chunk = self._policy.predict(Sight(own_slots, request["images"], request["state"], text))
        return torch.as_tensor(chunk).detach().float()

    def _check_distinct(self, slots: list[int]) -> None:
        if len(set(slots)) < len(slots) or len(slots) > self.description.max_envs:
            raise ProtocolError(f"expected distinct slots, at most {self.description.max_envs:,}")
