"""What the head camera shows in each mode, and tasks of other packages."""

import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import protomotions_eval as pe
from protomotions_eval.runtime.kernels import floats, open_device
from protomotions_eval.tasks.camera import Camera, brightness, head_model
from protomotions_eval.tasks.config import TaskMode, TaskTrial
from protomotions_eval.tasks.layouts import EpisodeLayouts
from protomotions_eval.tasks.task import Stage, load_task
from protomotions_eval.workflows.task import TaskConfig, TaskScorer, score_task
from tests.support.helpers import posed
from tests.support.task_helpers import START, standing

SIZE, EPISODES = 96, 24
each_task = pytest.mark.parametrize("task", ["touch", "navigate"])


@cache
def first_sights(task, mode):
    """The images [episodes, height, width, 3], and the draws."""
    task, device = load_task(task), open_device(None)
    staging = EpisodeLayouts(task, [TaskTrial(mode=mode)], EPISODES, device)
    camera = Camera(head_model(task), task.scene, (SIZE, SIZE), device)
    images = camera.draw(floats(START, device).expand(EPISODES, -1), staging.scenes)
    return images.cpu().numpy().astype(float), staging.conditions(np.arange(EPISODES))


def is_green(images):
    return images[..., 1] > 1.5 * np.maximum(images[..., 0], images[..., 2])


def luma(images):
    return images @ [0.299, 0.587, 0.114]


def test_the_marker_is_where_the_head_cameras_geometry_puts_it():
    images, draws = first_sights("touch", "execution")
    eye, pitch = posed(START).body("torso_link").xpos + np.array([0.07, 0, 0.43]), np.radians(48)
    x, y, z = (draws[f"marker_{axis}"] - origin for axis, origin in zip("xyz", eye, strict=True))
    depth, up = x * np.cos(pitch) - z * np.sin(pitch), x * np.sin(pitch) + z * np.cos(pitch)
    expected = SIZE / 2 * (1 - np.stack([up, y], axis=1) / depth[:, None] / np.tan(np.radians(48)))
    np.testing.assert_allclose(
        [np.argwhere(green).mean(axis=0) + 0.5 for green in is_green(images)], expected, atol=1.5
    )


@each_task
@pytest.mark.parametrize("mode", ["base_test", "execution", "semantic"])
def test_the_goal_is_in_view_from_the_start(task, mode):
    assert is_green(first_sights(task, mode)[0]).sum(axis=(1, 2)).min() >= 8


@each_task
def test_each_light_does_what_its_name_says(task):
    (usual, _), (lit, draws) = first_sights(task, "base_test"), first_sights(task, "vision")
    ratio, kind = luma(lit).mean(axis=(1, 2)) / luma(usual).mean(axis=(1, 2)), draws["lighting"]
    assert kind.tolist() == ["dim", "bright", "tinted", "side"] * (EPISODES // 4)
    levelled = np.isin(kind, ["dim", "bright"])
    np.testing.assert_allclose(ratio[levelled], draws["light_level"][levelled], rtol=0.05)
    assert ratio[kind == "dim"].max() < 0.61 < 1.35 < ratio[kind == "bright"].min()
    cast = np.ptp(lit.mean(axis=(1, 2)) / usual.mean(axis=(1, 2)), axis=1)
    assert cast[kind == "tinted"].min() > 0.4 > 0.1 > cast[kind != "tinted"].max()


@each_task
def test_side_light_keeps_the_brightness_through_an_episode_while_shadows_move(task):
    trials, played = [TaskTrial(), TaskTrial(mode=TaskMode(name="side", lighting=["side"]))], []
    scorer = TaskScorer(TaskConfig(task=task, episodes=3, image_size=64, sim="mujoco"), trials)
    scorer.score_trials(scorer.load("expert"), trials, played.append)
    played.sort(key=lambda episode: episode.job)
    for pair in zip(played[:3], played[3:], strict=True):
        assert np.array_equal(pair[0].qpos, pair[1].qpos)
        images = [np.stack([*episode.images(every=20)]) for episode in pair]
        usual, side = map(luma, images)
        np.testing.assert_allclose(brightness(torch.from_numpy(images[1])), side.mean(axis=(1, 2)) / 255)
        np.testing.assert_allclose(side.mean(axis=(1, 2)), usual.mean(axis=(1, 2)), rtol=0.03)
        assert (side < 0.8 * usual).mean() > 0.005
        assert (side > 1.2 * usual).mean() > 0.005


@each_task
def test_the_semantic_mode_changes_looks_and_adds_look_alikes_but_moves_nothing(task):
    (usual, places), (restyled, draws) = first_sights(task, "base_test"), first_sights(task, "semantic")
    assert all(np.array_equal(draws[name], drawn) for name, drawn in places.items())
    assert set(draws["floor_look"]) == {"wood", "slate"}
    assert len(set(draws["marker_look" if task == "touch" else "zone_look"])) == 2
    assert (np.abs(restyled - usual).max(axis=-1) > 10).mean() > 0.7
    assert (is_green(restyled) != is_green(usual)).any(axis=(1, 2)).all()
    for images, expected in ((usual, False), (restyled, True)):
        blue, yellow = images[..., 2] > 4 * images[..., 0], images[..., 1] > 5 * images[..., 2]
        for decoy in (blue & ~is_green(images), yellow & ~is_green(images)):
            assert (decoy.any(axis=(1, 2)) == expected).mean() > 0.9


@given(st.sampled_from(["touch", "navigate"]), st.integers(0, 2**31 - 1))
def test_execution_draws_the_same_quantiles_of_wider_ranges(task, seed):
    scene = load_task(task).scene
    modes = [TaskMode(name="middle", spread=0), *map(TaskMode.model_validate, ["base_test", "execution"])]
    middle, usual, wide = (np.array([*Stage(scene, mode, seed).draws.values()]) for mode in modes)
    np.testing.assert_allclose(wide - middle, 1.25 * (usual - middle), atol=1e-12)
    assert (usual != middle).all()


def test_a_mode_can_come_from_a_file_but_cannot_take_a_built_in_name(tmp_path):
    (tmp_path / "dusk.yaml").write_text("lighting: [dim]\npayload: [1, 2]\n")
    result = score_task("touch", standing(), mode=tmp_path / "dusk.yaml", episodes=2, max_steps=2, sim="mujoco")
    assert result.summary()["mode"] == "dusk"
    assert result.provenance["evaluator"]["mode"]["lighting"] == ["dim"]
    assert result.episodes.conditions["payload"].min() > 1
    assert TaskMode(name="dusk", lighting="dim").lighting == ("dim",)
    with pytest.raises(pe.InputError, match="a name of its own"):
        score_task("touch", "expert", mode={"name": "vision", "lighting": ["dim"]})


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"goal": pe.Goal(lambda world: world.prop("marker")[:, 2] > 5)}, "gave torch.bool; give the metres left"),
        ({"goal": pe.Goal(lambda world: world.prop("maker")[:, 2])}, "no prop 'maker'; choose from marker"),
        ({"scene": replace(load_task("touch").scene, arrange=lambda stage: stage.put("marker", (1, 0)))}, "x, y and z"),
    ],
)
def test_a_slip_in_a_task_of_ones_own_is_named_and_not_scored(part, message):
    with pytest.raises(pe.InputError, match=message):
        score_task(replace(load_task("touch"), **part), standing(), episodes=1, max_steps=2, sim="mujoco")


PLUGIN = """
from protomotions_eval.tasks.task import Look, Prop, Scene
from protomotions_eval.tasks.task import Goal, Task

def arrange(stage):
    stage.put("bar", (0, 0, stage.uniform("height", 0.9, 1.5)))

DUCK = Task(
    name="duck",
    instruction="Get your head under the bar.",
    scene=Scene({"bar": Prop({"red": Look("box", (0.02, 1, 0.02), (1, 0, 0))})}, arrange),
    goal=Goal(lambda world: world.body("head")[:, 2] - world.prop("bar")[:, 2]),
    seconds=0.1,
)
"""


def test_another_package_adds_a_task_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "ducking.py").write_text(PLUGIN)
    (info := tmp_path / "ducking-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: ducking\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[protomotions_eval.tasks]\nduck = ducking:DUCK\nodd = ducking:arrange\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "ducking", raising=False)

    columns = score_task("duck", standing(), episodes=12, sim="mujoco").episodes.columns()
    assert 0 < columns["success"].sum() < 12
    assert np.array_equal(columns["success"], columns["condition/height"] > 1.16)
    assert np.array_equal(columns["steps"], np.where(columns["success"], 1, 5))
    with pytest.raises(pe.InputError, match="no scripted expert"):
        score_task("duck", "expert", sim="mujoco")
    with pytest.raises(pe.InputError, match="must name a Task"):
        load_task("odd")
