"""The motion tracking task: its settings, and the one function that builds its evaluator."""

from pathlib import Path

from protomotions_eval.evaluator.config import EvaluatorConfig
from protomotions_eval.model.motions import MotionsConfig
from protomotions_eval.model.robot import Robot, g1
from protomotions_eval.sim import SimConfig


class ScoreConfig(EvaluatorConfig, SimConfig, MotionsConfig):
    """Every key of `score`: the same in YAML, on the command line and in Python."""

    reweighting: None = None
    contract: Path | None = None
    """A contract file, a run's folder, or a built-in contract's name. None: what the policy's own files say."""
    robot: Path | None = None
    """A robot's description, or its MJCF with the description beside it. None: the G1."""

    def load_robot(self) -> Robot:
        return g1() if self.robot is None else Robot(self.robot)
