"""Camera tasks from end to end. The oracles are MuJoCo's own kinematics and contacts, and plain tracking."""

import json
from dataclasses import replace

import av
import mujoco
import numpy as np
import pytest
import torch
from PIL import Image

import protomotions_eval as pe
from protomotions_eval.cli import main
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER
from protomotions_eval.results.media import read_media
from protomotions_eval.results.stored import load_result
from protomotions_eval.tasks import protocol
from protomotions_eval.tasks.camera import physics_model
from protomotions_eval.tasks.config import TaskConfig, TaskMode, TaskTrial
from protomotions_eval.tasks.navigate import NAVIGATE
from protomotions_eval.tasks.policy import ChunkPolicy
from protomotions_eval.tasks.task import Stage, load_task
from protomotions_eval.tasks.touch import TOUCH
from protomotions_eval.workflows.task import TaskScorer, score_task
from tests.support.helpers import posed, rows, swaying
from tests.support.task_helpers import START, Playing, Watching, episodes_of, standing


def test_the_expert_touches_the_marker_and_stays_on_it():
    result, episodes = episodes_of("touch", "expert", episodes=20, mode="execution")
    assert result.success_rate >= 0.9
    for episode in filter(lambda episode: episode.success, episodes):
        hand = np.array([posed(qpos).site("right_rubber_hand").xpos.copy() for qpos in episode.qpos])
        on_marker = np.linalg.norm(hand - episode.prop_pos[0], axis=1) <= 0.08
        assert on_marker[-15:].all()
        assert not on_marker[-16]


def test_the_expert_walks_past_the_boxes_into_the_zone():
    result, episodes = episodes_of("navigate", "expert", episodes=10)
    assert result.success_rate >= 0.9
    for episode in filter(lambda episode: episode.success, episodes):
        feet = np.array(
            [posed(episode.qpos[-1]).body(f"{side}_ankle_roll_link").xpos[:2] for side in ("left", "right")]
        )
        assert np.linalg.norm(feet - episode.prop_pos[0, :2], axis=1).max() == pytest.approx(0.45, abs=0.06)


@pytest.mark.parametrize(
    ("file", "contract"), [("wbc/policy.onnx", None), ("twist2/policy/twist2_1017_20k.onnx", "twist2")]
)
@pytest.mark.parametrize("task", ["touch", "navigate"])
def test_other_trackers_follow_the_experts(data, task, file, contract):
    result = score_task(task, "expert", tracker=data / file, contract=contract, episodes=4, sim="mujoco")
    assert result.success_rate >= 0.75
    assert result.provenance["task"]["tracker_sha256"] == pe.load_policy(data / file, contract).digest()


@pytest.mark.parametrize(("task", "episodes"), [("touch", 48), ("navigate", 24)])
def test_an_expert_that_must_guess_where_the_goal_is_mostly_fails(task, episodes):
    """It is shown the middle of every range, which is the best guess."""
    middle = torch.tensor(Stage(load_task(task).scene, TaskMode(name="middle", spread=0), 0).places)

    class Guessing(Watching):
        uses_camera = False

        def predict(self, sight):
            world = sight.world._replace(prop_pos=middle.expand(len(sight.slots), -1, -1))
            return self.expert.predict(sight._replace(world=world))

    result, _ = episodes_of(task, Guessing(task), episodes=episodes, max_steps=400)
    assert result.success_rate <= 1 / 3


def test_a_robot_that_stands_times_out_and_one_that_lies_down_falls():
    result = score_task("touch", standing(), episodes=2, sim="mujoco")
    columns = result.episodes.columns()
    assert (columns["failure"].tolist(), columns["steps"].tolist()) == (["timeout"] * 2, [100] * 2)
    assert columns["progress"].max() < 0.2

    lying = START.copy()
    lying[2:7] = 0.1, 0.5**0.5, 0, 0.5**0.5, 0
    lying[7:] = 1.5
    result, (episode,) = episodes_of("navigate", Playing(lying[None]), episodes=1)
    assert result.summary()["failures"] == {"fall": 1}
    assert len(episode.qpos) == result.episodes.primary.steps[0] + 1 < 200
    root = posed(episode.qpos[-1]).body("pelvis")
    assert root.xpos[2] < 0.36 or root.xmat[8] < np.cos(np.radians(68))


def test_a_box_is_solid_and_a_marker_is_not(sim):
    def put_in_the_robot(prop):
        def arrange(stage):
            stage.put("zone", (3, 0, 0))
            stage.put(prop, (0.2, 0, 0.4))

        scene = replace(NAVIGATE.scene, arrange=arrange)
        _, (episode,) = episodes_of(replace(NAVIGATE, scene=scene), standing(), episodes=1, max_steps=10, sim=sim)
        return episode.qpos

    undisturbed = put_in_the_robot("blue_zone")
    assert np.abs(undisturbed[-1] - START).max() < 0.2
    assert np.abs(put_in_the_robot("box") - undisturbed).max() > 0.02
    model = physics_model(NAVIGATE, pe.g1().model)
    state = mujoco.MjData(model)
    state.qpos[2] = 2
    mujoco.mj_forward(model, state)
    assert not (model.body_mocapid[model.geom_bodyid[state.contact.geom]] >= 0).any()


def test_a_clip_as_one_chunk_is_tracked_as_in_plain_scoring(tmp_path):
    motion = swaying(3, 80).qpos
    motion = START + (motion - motion[0]) * np.linspace(0, 1, 81)[:, None] ** 3 * 4
    motion[:, 3:7] = START[3:7]
    pe.score(SHIPPED_TRACKER, [pe.Clip("sway", motion, 50.0)], sim="mujoco", save_rollouts=tmp_path / "it.motionlib")
    expected = pe.load_motions(tmp_path / "it.motionlib").qpos[:40]

    def error(**settings):
        policy = Playing(motion, 81, settings.get("chunk_steps"))
        _, (episode,) = episodes_of("touch", policy, episodes=1, max_steps=40, **settings)
        return np.abs(episode.qpos - expected).max()

    assert error() < 1e-3
    assert error(chunk_steps=7) < 1e-3
    assert error(lookahead="hold") > 1e-2


def test_under_hold_the_length_of_a_chunk_does_not_matter():
    motion = START + np.outer(np.linspace(0, 0.5, 60), np.arange(36) == 22)
    short, long = (
        episodes_of("touch", Playing(motion, steps), episodes=1, max_steps=30, lookahead="hold")[1][0]
        for steps in (1, 25)
    )
    assert np.array_equal(short.qpos, long.qpos)
    assert short.qpos[-1, 22] > START[22] + 0.1


@pytest.mark.parametrize("task", ["touch", "navigate"])
def test_images_and_rows_do_not_depend_on_the_env_count(sim, task):
    mode = {"name": "all", "lighting": ["side", "dim"], "restyle": True, "distractors": True, "friction": [0.8, 1.2]}

    def run(**settings):
        policy = Watching(task)
        steps = 52 if task == "touch" else 22
        result = score_task(task, policy, episodes=5, mode=mode, image_size=24, max_steps=steps, sim=sim, **settings)
        assert result.provenance["repeatable"]
        return rows(result), {seed: np.stack(images).tobytes() for seed, images in policy.seen.items()}

    expected = run(num_envs=5, shrink=False)
    assert run(num_envs=3) == expected
    if sim == "mujoco":
        assert run(num_envs=1) == expected
        assert run(blind=True)[0] != expected[0]


def test_envs_that_restart_apart_are_still_asked_together():
    policy = Watching("touch")
    result = score_task("touch", policy, episodes=12, num_envs=4, image_size=16, sim="mujoco")
    assert len(set(result.episodes.primary.steps)) > 1
    assert policy.batches == [4] * 9
    assert result.effort.scored_steps == result.episodes.primary.steps.sum()


def test_chunks_of_changing_length_are_played_row_by_row():
    class Wavering(Watching):
        def predict(self, sight):
            self.batches.append(len(sight.slots))
            return self.expert.predict(sight)[:, : (20, 3, 11, 7)[len(self.batches) % 4]]

    # Under `hold`, the same rows make the same episode however they are cut up.
    result, episodes = episodes_of("touch", Wavering("touch"), episodes=5, num_envs=3, lookahead="hold")

    class Replaying(Watching):
        def predict(self, sight):
            (actions,) = (episode.actions for episode in episodes if episode.seed == self.seeds[sight.slots[0]])
            return torch.from_numpy(actions[None])

    again, _ = episodes_of("touch", Replaying("touch"), episodes=5, num_envs=1, lookahead="hold")
    assert np.array_equal(again.episodes.primary.steps, result.episodes.primary.steps)
    np.testing.assert_allclose(*(it.episodes.metrics["joint_error"].means for it in (again, result)), rtol=1e-3)


def test_an_episode_that_overflows_is_played_again_and_recorded_once():
    settings = {"episodes": 2, "max_steps": 12, "sim": "warp"}
    roomy, _ = episodes_of("touch", "expert", **settings)
    cramped, episodes = episodes_of("touch", "expert", room={"constraints": 32}, **settings)
    assert cramped.effort.episodes_redone >= 2
    assert rows(cramped) == rows(roomy)
    assert [len(episode.qpos) for episode in episodes] == [12, 12]


@pytest.mark.parametrize("blind", [False, True])
def test_a_recorded_episode_holds_what_the_policy_saw_and_said(blind):
    policy, settings = Watching("touch"), {"mode": "vision", "image_size": (20, 28), "blind": blind}
    result, episodes = episodes_of("touch", policy, episodes=5, num_envs=2, **settings)
    assert [episode.name for episode in episodes] == result.episodes.columns()["clip"].tolist()
    assert [episode.seed for episode in episodes] == [protocol.episode_seed("touch", 0, i) for i in range(5)]
    for episode, steps in zip(episodes, result.episodes.primary.steps, strict=True):
        images = np.stack([*episode.images()])
        assert images.shape == (steps, 20, 28, 3)
        assert np.array_equal(images[::20], policy.seen[episode.seed])
        assert np.array_equal(episode.states[::20], policy.states[episode.seed])
        assert np.array_equal(episode.actions, np.concatenate(policy.said[episode.seed])[:steps])


def test_a_policy_gets_no_more_envs_than_it_can_follow_and_no_truth_unless_privileged():
    class Single(Playing):
        max_envs, image_size = 2, (12, 16)

        def predict(self, sight):
            assert set(sight.slots) <= {0, 1}
            assert sight.world is None
            assert sight.images.shape[1:] == (12, 16, 3)
            assert sight.instruction == TOUCH.instruction
            return super().predict(sight)

    result = score_task("touch", Single(START[None]), episodes=5, max_steps=3, sim="mujoco")
    assert (result.provenance["num_envs"], result.provenance["repeatable"]) == (2, False)
    assert result.summary()["num_capped"] == 5
    with pytest.raises(pe.InputError, match="12 x 16"):
        score_task("touch", Single(START[None]), image_size=32, sim="mujoco")


def test_a_bad_chunk_or_a_crash_is_an_error_and_the_scorer_carries_on():
    class Faulty(ChunkPolicy):
        source, uses_camera = "faulty", False

        def __init__(self, spoil):
            self.spoil = spoil

        def predict(self, sight):
            return self.spoil(torch.from_numpy(protocol.encode_actions(pe.g1(), np.tile(START, (2, 4, 1)))))

    scorer = TaskScorer(TaskConfig(task="touch", episodes=2, max_steps=6, sim="mujoco"))
    expected = rows(scorer.score(Faulty(lambda chunk: chunk)))
    faults = {
        r"shape \[2, 40\]": lambda chunk: chunk[:, 0],
        r"shape \[1, 4, 40\]": lambda chunk: chunk[:1],
        r"shape \[2, 0, 40\]": lambda chunk: chunk[:, :0],
        "need --decoder": lambda chunk: torch.zeros(2, 4, 64),
        "NaN": lambda chunk: chunk.index_fill(2, torch.tensor(39), torch.nan),
        "beyond": lambda chunk: chunk * 1e30,
        "no rotation": torch.zeros_like,
    }
    for message, spoil in faults.items():
        with pytest.raises(pe.InputError, match=f"faulty: .*{message}"):
            scorer.score(Faulty(spoil))
    with pytest.raises(ZeroDivisionError):
        scorer.score(Faulty(lambda chunk: 1 / 0))
    assert rows(scorer.score(Faulty(lambda chunk: chunk))) == expected


def test_the_policys_seconds_are_kept_apart(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])

    class Slow(Playing):
        def predict(self, sight):
            clock[0] += 100
            return super().predict(sight)

    effort = score_task("touch", Slow(START[None], 5), episodes=1, max_steps=10, sim="mujoco").effort
    assert (effort.seconds, effort.policy_seconds) == (0, 200)


def test_trials_that_share_a_batch_give_the_rows_of_their_own_runs():
    trials = [TaskTrial(mode="execution", seed=1), TaskTrial(mode="base_test", seed=1), TaskTrial(seed=2)]
    scorer = TaskScorer(TaskConfig(task="touch", episodes=3, max_steps=25, sim="mujoco"), trials)
    wide, usual, other = scorer.score_trials(scorer.load("expert"), trials)
    assert rows(usual) == rows(score_task("touch", "expert", episodes=3, max_steps=25, seed=1, sim="mujoco"))
    assert wide.episodes.clips == usual.episodes.clips
    assert not set(usual.episodes.clips) & set(other.episodes.clips)
    assert (wide.summary()["mode"], other.provenance["seed"]) == ("execution", 2)


def test_the_command_writes_results_pictures_videos_and_a_report(tmp_path, capsys):
    out = tmp_path / "out"
    run = ["task", "touch", "--policy", "expert", "--episodes", "4", "--sim", "mujoco", "--image-size", "32x48"]
    assert main([*run, "--mode", "vision", "--set", "max_steps=48", "--out", str(out)]) == 0
    assert "The policy took" in capsys.readouterr().out
    stored = load_result(out)
    assert 0 < stored.summary["num_succeeded"] < 4 == stored.summary["num_clips"]
    assert stored.conditions["lighting"].tolist() == ["dim", "bright", "tinted", "side"]
    assert stored.summary["provenance"]["task"].items() >= {"name": "touch", "image_size": [32, 48]}.items()
    assert (out / "failed_clips.txt").read_text().split() == stored.columns["clip"][~stored.columns["success"]].tolist()

    items, page = read_media(out), (out / "report.html").read_text()
    assert all(item.file in page for item in items)
    for item in items[:4]:
        luma = np.asarray(Image.open(out / "media" / item.file).convert("L")).mean() / 255
        assert float(item.caption.split()[-1]) == pytest.approx(luma, abs=0.003)
    assert [(item.caption.split()[0], item.success) for item in items[4:]] == [
        (view, success) for success in (True, False) for view in ("Head", "Overhead")
    ]
    for item in items[4:]:
        with av.open(str(out / "media" / item.file)) as video:
            assert len([*video.decode()]) in (23, 24)

    held = ["--mode", "vision", "--set", "max_steps=48", "--set", "media=false", "--blind"]
    assert main([*run, *held, "--out", str(tmp_path / "blind")]) == 0
    assert main(["compare", str(out), str(tmp_path / "blind"), "--out", str(tmp_path / "both")]) == 0
    assert main([*run, "--set", "media=false", "--out", str(out)]) == 0
    assert not [*(out / "media").glob("*.mp4")]
    assert json.loads((out / "summary.json").read_text())["mode"] == "base_test"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tuch --policy expert", "choose from navigate, touch"),
        ("touch --policy nowhere", "no such folder"),
        ("touch --policy expert --tracker http://127.0.0.1:8443", "give its file, not a URL"),
        ("touch --policy expert --max-steps 0", "max_steps"),
        ("touch --policy expert expert", "one policy, or several URLs"),
        ("touch --policy expert --mode nominal", "choose from base_test, execution, vision, semantic"),
        ("touch --policy expert --episodes 0", "episodes"),
        ("touch --policy expert --episodes 100001", "100000"),
        ("touch --policy expert --image-size 96x", "image_size"),
        ("touch --policy expert --image-size 9999", "2048"),
        ("touch --policy expert --tracker a.onnx --decoder b.onnx", "one of the two"),
        ("touch --policy expert --tracker missing.onnx", "missing.onnx"),
        ("touch --policy expert --set sim=isaaclab", "no props"),
        ("touch --policy expert --set extra_metrics=fall", "unknown metric"),
        ("touch --policy expert --set task=navigate", "config key"),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, arguments, message):
    assert main(["task", *arguments.split(), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_tracker_in_the_camera_policys_place_is_named():
    for tracker, message in ((SHIPPED_TRACKER, "as --tracker"), (pe.load_policy(SHIPPED_TRACKER), "no camera policy")):
        with pytest.raises(pe.InputError, match=message):
            score_task("touch", tracker, episodes=1, sim="mujoco")
