"""Inputs for training runs in processes of their own."""

from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.support.helpers import mixed_clips
from tests.support.training import SMALL

ROOT = Path(__file__).parents[2]


@pytest.fixture
def training(tmp_path):
    for clip in mixed_clips(4):
        np.savetxt(tmp_path / f"{clip.name}.csv", clip.qpos, delimiter=",")
    settings = {"sim": "mujoco", "epochs": 6, "eval_every": 2, "fps": 50, "quat_order": "wxyz"}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(SMALL | settings))
    return ["train", tmp_path / "run.yaml", "--motions", tmp_path / "*.csv", "--out"]
