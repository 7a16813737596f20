"""What the env of an rsl_rl runner says of its policy and its clip."""

from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

from motion_lib.errors import InputError, blamed_on
from protomotions_eval.policies.contract_files import BUILT_IN, SourcedContract, contract_of_run
from protomotions_eval.policies.foreign_yaml import Settings
from protomotions_eval.policies.run_params import contract_from_live_env, env_of_run, trained_clip


def contract_of_runner(runner: Any) -> SourcedContract:
    """The live env goes before the run's files: every rank has it, and it knows the order of its joints."""
    if (settings := _live_settings(runner.env)) is not None:
        groups, joints = runner.alg.get_policy().obs_groups, runner.env.unwrapped.scene["robot"].joint_names
        with blamed_on("the runner's env"):
            contract = contract_from_live_env(settings, groups, joints, runner.env.clip_actions)
        return SourcedContract(contract, "the runner's env")
    if runner.logger.log_dir is not None and (stored := contract_of_run(Path(runner.logger.log_dir))) is not None:
        return stored
    raise InputError(
        "neither the runner's env nor a params/ in its log folder says what the actor observes; "
        f"pass contract= with a Contract, a YAML file or one of {', '.join(BUILT_IN)}"
    )


def clip_of_runner(runner: Any) -> Path | None:
    folder = runner.logger.log_dir
    return trained_clip(_live_settings(runner.env) or ({} if folder is None else env_of_run(Path(folder, "params"))))


def _live_settings(env: Any) -> Settings | None:
    """What a manager-based env of mjlab or Isaac Lab would write to `env.yaml`. None for any other env."""
    config: Any = env.cfg
    if not (hasattr(config, "observations") and is_dataclass(type(config))):
        return None
    return _plain(config.to_dict() if hasattr(config, "to_dict") else asdict(config))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if callable(value) and not isinstance(value, str):
        return getattr(value, "__name__", type(value).__name__)
    return value
