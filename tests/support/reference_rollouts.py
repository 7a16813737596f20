"""Holds scores to the independent rollouts of the real data."""

import csv
from pathlib import Path

import numpy as np
import pytest

import protomotions_eval as pe

ERRORS = {"global_pos_error": "global_m", "local_pos_error": "root_rel_m", "joint_error": "joint_rad"}


def reference(data, policy):
    with (data / "reference-rollouts.tsv").open() as file:
        return {Path(row["clip"]).stem: row for row in csv.DictReader(file, delimiter="\t") if row["policy"] == policy}


def assert_matches(result, expected):
    """The dynamics are chaotic; these are the tolerances that come with the reference."""
    found, few = result.episodes.columns(), len(expected) <= 10

    def column(name):
        return np.array([float(row[name]) for row in expected])

    # The reference drops a clip's last frame where it falls exactly on a control step.
    assert set(found["steps_total"] - column("steps")) <= {0, 1}
    finished = column("survived") == column("steps")
    assert abs(found["success"].sum() - finished.sum()) <= (1 if few else 4)
    assert abs(found["success/beyondmimic"].sum() - (column("strict") == column("steps")).sum()) <= (1 if few else 4)
    both = found["success"] & finished
    tolerances = (
        {"joint_error": 0.05} if few else {"joint_error": 0.02, "global_pos_error": 0.12, "local_pos_error": 0.12}
    )
    for name, tolerance in tolerances.items():
        assert found[name][both].mean() == pytest.approx(column(ERRORS[name])[both].mean(), rel=tolerance)


def score_against(data, name, policy, *motions, **settings):
    """The reference plays each clip once and whole, with any start glitch."""
    result = pe.score(policy, *motions, criteria="fall,beyondmimic", repeats=1, trim_start=0, **settings)
    rows = reference(data, name)
    assert_matches(result, [rows[clip.name] for clip in result.episodes.clips])
    return result
