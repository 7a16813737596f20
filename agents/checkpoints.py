"""Saves a training run as a checkpoint, and resumes it from one."""

import hashlib
from dataclasses import asdict, dataclass, replace
from typing import Self

import torch
from lightning.fabric import Fabric

from agents.config import TrainConfig
from agents.ppo import PpoAgent
from motion_lib.errors import InputError
from protomotions_eval.evaluator.reweighting import Reweighter
from protomotions_eval.policies.checkpoint import Checkpoint, Header
from protomotions_eval.runtime.state import State, prefixed, section
from protomotions_eval.sim.simulator import PHYSICS


@dataclass
class Counters:
    epoch: int = 0
    env_steps: int = 0
    best_success_rate: float = -1.0


@dataclass
class RunRecord:
    """A run's metadata apart from its counters. The defaults describe checkpoints up to release 0.2.0."""

    evaluated: bool = True
    """False if the checkpoint was taken before its epoch's evaluation, which a resumed run then performs."""
    scored_on: str | None = None
    """A digest of the clips and settings behind `best_success_rate`. Rates with different digests do not compare."""
    init_sha256: str | None = None
    """The SHA-256 of the `init_from` file that the run started from."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        return cls(**checkpoint.header.trainer.get("record", {}))


def make_checkpoint(
    agent: PpoAgent,
    reweighter: Reweighter | None,
    counters: Counters,
    record: RunRecord,
    config: TrainConfig,
    fabric: Fabric,
) -> Checkpoint:
    """Collects the run's state. Every rank must call it to contribute its episodes, and only rank 0 gets them all."""
    rollouts: list[State] = [{name: tensor.cpu() for name, tensor in agent.rollout_state().items()}]
    if fabric.world_size > 1:
        own, rollouts = rollouts[0], [{}] * fabric.world_size
        torch.distributed.gather_object(own, rollouts if fabric.is_global_zero else None)
    optimizer = agent.optimizer.state_dict()
    tensors = prefixed(
        model=agent.model.state_dict(),
        optimizer=prefixed(**{str(index): moments for index, moments in optimizer["state"].items()}),
        clips={"digests": torch.frombuffer(_clip_digests(agent), dtype=torch.uint8).view(-1, 32)},
        sampling={} if reweighter is None else reweighter.state_dict(),
        rollout=prefixed(**{str(rank): state for rank, state in enumerate(rollouts)}),
    )
    header = Header(
        contract=config.contract,
        network=config.network,
        observation_size=agent.env.observation.shape[1],
        joints=len(agent.model.log_std),
        trainer={
            "counters": asdict(counters),
            "record": asdict(record),
            "learning_rate": optimizer["param_groups"][0]["lr"],
            "rollout_layout": _rollout_layout(agent, fabric),
            "config": config.model_dump(mode="json"),
        },
    )
    return Checkpoint(header, tensors)


def rescored(best: Checkpoint, success_rate: float, scored_on: str | None) -> Checkpoint:
    """Returns the checkpoint with the success rate that it has on other clips or under other settings."""
    trainer = best.header.trainer | {
        "counters": best.header.trainer["counters"] | {"best_success_rate": success_rate},
        "record": asdict(replace(RunRecord.of(best), scored_on=scored_on)),
    }
    return replace(best, header=best.header.model_copy(update={"trainer": trainer}))


def resume(
    checkpoint: Checkpoint, agent: PpoAgent, reweighter: Reweighter | None, config: TrainConfig, fabric: Fabric
) -> Counters:
    """Restores a run. If its clips, envs or ranks have changed, episodes restart and everything else is restored."""
    tensors, trainer = checkpoint.tensors, checkpoint.header.trainer
    _check_shares_a_clip(tensors, agent)
    agent.model.load_state_dict(section(tensors, "model"))
    optimizer = agent.optimizer.state_dict()
    (group,) = optimizer["param_groups"]
    optimizer["state"] = {
        index: moments for index in group["params"] if (moments := section(tensors, f"optimizer.{index}"))
    }
    # Keep the adapted learning rate, unless the user has changed the configured one.
    if config.ppo.target_kl is not None and config.ppo.learning_rate == trainer["config"]["ppo"]["learning_rate"]:
        group["lr"] = trainer["learning_rate"]
    agent.optimizer.load_state_dict(optimizer)
    if reweighter is not None and (sampling := section(tensors, "sampling")):
        reweighter.load_state_dict(sampling)
    if trainer["rollout_layout"] == _rollout_layout(agent, fabric):
        rollout = section(tensors, f"rollout.{fabric.global_rank}")
        agent.load_rollout_state(_from_version_1(rollout) if checkpoint.header.format_version == 1 else rollout)
    else:
        agent.restart_episodes()
    return Counters(**trainer["counters"])


def _check_shares_a_clip(tensors: State, agent: PpoAgent) -> None:
    """Refuses a checkpoint that shares no clip with the library. In 0.2.0, only runs with reweighting list clips."""
    stored = tensors.get("clips.digests", tensors.get("sampling.digests"))
    if stored is None:
        return
    if {row.tobytes().hex() for row in stored.numpy()}.isdisjoint(clip.digest for clip in agent.motion_lib.clips):
        raise InputError("its run is on other clips; give those, or choose another --out and set init_from to it")


def _clip_digests(agent: PpoAgent) -> bytearray:
    return bytearray.fromhex("".join(clip.digest for clip in agent.motion_lib.clips))


def _from_version_1(rollout: State) -> State:
    """Upgrades the episodes of format version 1, which lack the mass factor and delay and store `varied` as a bool."""
    physics = rollout["env.sim.physics"]
    added = torch.tensor([PHYSICS["mass"], PHYSICS["action_delay"]]).expand(len(physics), -1)
    return rollout | {"env.sim.physics": torch.cat([physics, added], dim=1), "env.varied": rollout["env.varied"].int()}


def _rollout_layout(agent: PpoAgent, fabric: Fabric) -> str:
    """Describes what saved episodes depend on. Motion ids index the library, so the order of its clips counts."""
    env = agent.env
    clips = hashlib.sha256("".join(clip.digest for clip in env.motion_lib.clips).encode()).hexdigest()
    delay = f", delay {env.sim.max_delay}" if env.sim.max_delay else ""
    return f"{fabric.world_size} x {env.num_envs} envs on {env.device.type}, clips {clips}{delay}"
