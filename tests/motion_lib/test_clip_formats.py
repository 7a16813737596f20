"""Every format gives the same reference, and each convention is read, proved or asked for."""

import re
from dataclasses import replace
from importlib import resources

import mujoco
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import protomotions_eval as pe
from motion_lib.evidence import infer_from_floor, order_within_limits
from tests.support import clip_writers as writers
from tests.support.clip_writers import ISAAC, ISAAC_BODIES, WRITERS, dancing, reference, write
from tests.support.helpers import STANDING, mlp_policy
from tests.support.reference_rollouts import score_against

CLIP = dancing()
EXPECTED = reference(CLIP)
JOINT_NAMES = pe.g1().joint_names


def assert_reads_as_the_clip(path, **settings):
    assert_allclose(pe.load_motions(path, **settings).qpos, EXPECTED, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", WRITERS)
def test_one_clip_in_every_format_gives_the_same_reference(tmp_path, name):
    assert_reads_as_the_clip(write(CLIP, tmp_path, name), fps=50)


@given(st.integers(0, 10**6), st.floats(0.1, 0.5), st.sampled_from([30, 50, 60, 120]), st.data())
def test_any_clip_survives_any_format(tmp_path_factory, seed, seconds, fps, data):
    at_any_rate = [name for name in WRITERS if not re.search("sonic|onnx", name)]
    name, clip = data.draw(st.sampled_from(list(WRITERS) if fps == 50 else at_any_rate)), dancing(seed, seconds, fps)
    library = pe.load_motions(write(clip, tmp_path_factory.mktemp("any"), name), fps=fps)
    assert_allclose(library.qpos, reference(clip), rtol=0, atol=1e-5)


def test_formats_mix_in_one_folder_and_flags_touch_only_what_files_leave_open(tmp_path):
    found_in_folders = [name for name in WRITERS if name not in ("unitree.csv", "beyondmimic.onnx", "holosoma.onnx")]
    for seed, name in enumerate(found_in_folders):
        write(dancing(seed, 0.4, 100 if name.endswith("csv") else 50), tmp_path, name)
    library = pe.load_motions(tmp_path, fps=100, quat_order="wxyz", joint_order="mujoco")
    by_file = {clip.source.name: library.clip(i).qpos for i, clip in enumerate(library.clips)}
    for seed, name in enumerate(found_in_folders):
        assert_allclose(by_file[name], reference(dancing(seed, 0.4)), rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", ["unitree.csv", "bones.csv"])
def test_a_frame_rate_is_never_guessed(tmp_path, name):
    with pytest.raises(pe.InputError, match=f"{name}: a CSV stores no frame rate; pass --fps"):
        pe.load_motions(write(CLIP, tmp_path, name))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_pickle_protocol_is_read(tmp_path, protocol):
    writers.write_gmr(CLIP, tmp_path / "a.pkl", protocol=protocol)
    assert_reads_as_the_clip(tmp_path / "a.pkl")


def test_a_clip_in_isaac_order_scores_as_before(tmp_path):
    first, second = (
        pe.score(mlp_policy(), write(CLIP, tmp_path, name), sim="mujoco", repeats=1).episodes.columns()
        for name in ("mjlab.npz", "isaac.npz")
    )
    assert all(np.array_equal(first[key], second[key]) for key in first.keys() - {"clip"})


def test_stored_bodies_prove_a_swapped_quaternion(tmp_path):
    writers.write_npz(CLIP, tmp_path / "a.npz", body_quat_w=writers.bodies(CLIP.qpos)[1][..., writers.XYZW])
    assert_reads_as_the_clip(tmp_path / "a.npz")


def test_stale_bodies_and_pickled_side_fields_do_no_harm(tmp_path):
    body_pos = writers.bodies(CLIP.qpos)[0][:, ISAAC_BODIES]
    body_pos[:20, 1:] += 10
    body_pos[-20:, 1:] = np.nan
    pickled = {"joint_names": np.array(JOINT_NAMES, object), "robot": np.array({"name": "g1"})}
    writers.write_npz(CLIP, tmp_path / "a.npz", ISAAC, ISAAC_BODIES, body_pos_w=body_pos, **pickled)
    assert_reads_as_the_clip(tmp_path / "a.npz")


def test_bodies_that_fit_no_order_are_refused_until_the_order_is_known(tmp_path):
    order, body_pos = np.roll(np.arange(29), 5), writers.bodies(CLIP.qpos)[0]
    writers.write_npz(CLIP, tmp_path / "odd.npz", order)
    with pytest.raises(pe.InputError, match="body positions are not where its joint angles put them"):
        pe.load_motions(tmp_path / "odd.npz")
    writers.write_npz(CLIP, tmp_path / "named.npz", order, joint_names=np.take(JOINT_NAMES, order))
    assert_reads_as_the_clip(tmp_path / "named.npz")
    body_pos[:, 1:] += 5
    writers.write_npz(CLIP, tmp_path / "stale.npz", ISAAC, body_pos_w=body_pos)
    assert_reads_as_the_clip(tmp_path / "stale.npz", joint_order="isaac")


def test_a_csv_in_isaac_order_is_asked_about(tmp_path):
    qpos = CLIP.qpos.copy()
    qpos[:, 7 + 15] -= 1.0  # A raised left arm, whose column is the right ankle's in MuJoCo's order.
    clip = replace(CLIP, qpos=qpos)
    writers.write_csv(clip, tmp_path / "a.csv", joints=ISAAC)
    with pytest.raises(pe.InputError, match="pass --joint-order isaac"):
        pe.load_motions(tmp_path / "a.csv", fps=50)
    assert_allclose(pe.load_motions(tmp_path / "a.csv", fps=50, joint_order="isaac").qpos, reference(clip))


def test_a_quaternion_order_that_the_motion_contradicts_is_refused(tmp_path):
    writers.write_gmr(CLIP, tmp_path / "a.pkl", order="wxyz")
    with pytest.raises(pe.InputError, match="pass --quat-order wxyz"):
        pe.load_motions(tmp_path / "a.pkl")
    assert_reads_as_the_clip(tmp_path / "a.pkl", quat_order="wxyz")
    with pytest.raises(pe.InputError, match="leave out --quat-order xyzw"):
        pe.load_motions(write(CLIP, tmp_path, "kimodo.csv"), fps=50, quat_order="xyzw")


def test_a_manifest_has_the_last_word(tmp_path):
    write(CLIP, tmp_path, "kimodo.csv")
    (tmp_path / "a.yaml").write_text("motions: [{file: kimodo.csv, fps: 50, quat_order: xyzw}]")
    library = pe.load_motions(tmp_path / "a.yaml", fps=30, quat_order="wxyz")
    assert_allclose(np.abs(library.qpos[:, 3:7]), np.abs(np.roll(EXPECTED[:, 3:7], 1, axis=1)), atol=1e-6)


def test_a_motion_that_proves_nothing_is_asked_about(tmp_path):
    in_the_air = replace(CLIP, qpos=CLIP.qpos + 4 * np.eye(36)[2])
    with pytest.raises(pe.InputError, match="does not show whether the quaternions are xyzw or wxyz"):
        pe.load_motions(write(in_the_air, tmp_path, "kimodo.csv"), fps=50)
    assert_allclose(pe.load_motions(tmp_path, fps=50, quat_order="wxyz").qpos, reference(in_the_air))


@pytest.mark.parametrize("name", ["unitree.csv", "kimodo.csv"])
def test_a_robot_that_stands_still_and_unturned_is_upright_in_either_order(tmp_path, name):
    library = pe.load_motions(write(pe.Clip("still", np.tile(STANDING, (5, 1)), 50), tmp_path, name), fps=50)
    assert not library.qpos[:, 4:6].any()


def test_a_protomotions_library_brings_names_rates_and_weights(tmp_path):
    clips = [dancing(0, 1, 30), dancing(1, 0.5, 120)]
    writers.write_protomotions_library(clips, tmp_path / "a.pt", motion_weights=torch.tensor([0.25, 2.0]))
    library = pe.load_motions(tmp_path / "a.pt")
    assert (writers.names(library), library.weights.tolist()) == (["dance0", "dance1"], [0.25, 2.0])
    assert_allclose(library.qpos, np.vstack([reference(clip) for clip in clips]), rtol=0, atol=1e-5)


def test_an_embedded_clip_keeps_its_joint_velocities(tmp_path):
    for name in ("beyondmimic.onnx", "holosoma.onnx"):
        qvel = pe.load_motions(write(CLIP, tmp_path, name)).qvel
        assert_allclose(qvel[:, 6:], CLIP.qpos[:, 7:] + 9, atol=1e-5)
    # holosoma stores no velocity of the root.
    expected = np.empty(35)
    mujoco.mj_differentiatePos(pe.g1().model, expected, 2 / 50, CLIP.qpos[9], CLIP.qpos[11])
    assert_allclose(qvel[10, :6], expected[:6], atol=1e-3)


@pytest.fixture(scope="module")
def stiff_robot(tmp_path_factory):
    """The G1 without its waist's roll and pitch and its wrists' pitch and yaw."""
    folder, package = tmp_path_factory.mktemp("robot"), resources.files("protomotions_eval.model")
    gone = r'<(joint name|position joint)="(waist_(roll|pitch)|\w+_wrist_(pitch|yaw))_joint"[^>]*>'
    (folder / "g1.xml").write_text(re.sub(gone, "", (package / "g1.xml").read_text()))
    (folder / "g1.yaml").write_text((package / "g1.yaml").read_text())
    return pe.Robot(folder / "g1.yaml")


@pytest.mark.parametrize("name", WRITERS)
def test_a_g1_with_fewer_joints_drops_the_others(tmp_path, stiff_robot, name):
    expected = np.delete(EXPECTED, 7 + np.array([13, 14, 20, 21, 27, 28]), axis=1)
    library = pe.load_motions(write(CLIP, tmp_path, name), fps=50, robot=stiff_robot)
    assert_allclose(library.qpos, expected, rtol=0, atol=1e-5)
    assert library.qvel.shape[1] == 6 + 23


def test_a_g1_with_fewer_joints_reads_its_own_clips_and_the_full_ones_pack(tmp_path, stiff_robot):
    kept = [JOINT_NAMES.index(name) for name in stiff_robot.joint_names]
    writers.write_csv(CLIP, tmp_path / "own.csv", joints=kept)
    pe.pack(write(CLIP, tmp_path, "unitree.csv"), tmp_path / "full.motionlib", fps=50)
    for name in ("own.csv", "full.motionlib"):
        library = pe.load_motions(tmp_path / name, fps=50, robot=stiff_robot)
        assert_allclose(library.qpos[:, 7:], EXPECTED[:, 7:][:, kept])
    with pytest.raises(pe.InputError, match="it has 30 columns; expected 36"):
        pe.load_motions(tmp_path / "own.csv", fps=50)


def test_the_orders_of_64_real_csvs_show_in_their_motion(data):
    files = [(file, 60, "xyzw") for file in (data / "g1-moves/csv").glob("*.csv")]
    files += [(file, 30, "wxyz") for file in (data / "protomotions/kimodo_csv").glob("*.csv")]
    assert len(files) == 64
    swapped = []
    for file, fps, order in files:
        rows = np.loadtxt(file, delimiter=",")
        assert infer_from_floor(rows, fps, pe.g1()) == (order, True), file.name
        assert order_within_limits(rows[:, 7:], pe.g1()) == "mujoco", file.name
        # The controls: the same motion, saved the other way.
        assert order_within_limits(rows[:, 7:][:, ISAAC], pe.g1()) == "isaac", file.name
        rows[:, 3:7] = np.roll(rows[:, 3:7], 1 if order == "xyzw" else -1, axis=1)
        swapped.append(infer_from_floor(rows, fps, pe.g1()).order)
        assert swapped[-1] != order, file.name
    # Read as wxyz, an xyzw robot that faces along x is merely turned around. Those are asked about.
    assert swapped.count(None) <= 2


@pytest.mark.parametrize("name", ["B_Fence1", "B_HandsUp", "M_ShortMove14"])
def test_a_real_npz_matches_its_csv_in_either_joint_order(data, tmp_path, name):
    from_npz = pe.load_motions(data / f"g1-moves/npz/{name}.npz")
    from_csv = pe.load_motions(data / f"g1-moves/csv/{name}.csv", fps=60)
    # The npz lacks the CSV's last frame.
    assert_allclose(from_npz.qpos, from_csv.qpos[: len(from_npz.qpos)], rtol=0, atol=1e-4)
    fields = dict(np.load(data / f"g1-moves/npz/{name}.npz"))
    fields |= {key: fields[key][:, ISAAC_BODIES] for key in ("body_pos_w", "body_quat_w")}
    np.savez(tmp_path / "isaac.npz", **fields | {"joint_pos": fields["joint_pos"][:, ISAAC]})
    assert pe.load_motions(tmp_path).digest == from_npz.digest


def test_real_motion_files_match_their_csvs(data):
    motions = pe.load_motions(data / "protomotions/motion")
    csvs = pe.load_motions(data / "protomotions/kimodo_csv", fps=30)
    # ProtoMotions lifts the root so that the feet clear the floor.
    assert_allclose(motions.qpos[:, 3:], csvs.qpos[:, 3:], rtol=0, atol=1e-4)
    assert_allclose(motions.qpos[:, :3], csvs.qpos[:, :3], rtol=0, atol=0.05)


def test_the_real_embedded_clip_plays_one_row_a_step(data):
    embedded = pe.load_motions(data / "g1-moves/policy/B_Fence1.onnx")
    rows = pe.load_motions(data / "g1-moves/npz/B_Fence1.npz", control_fps=60)
    assert_allclose(embedded.qpos, rows.qpos, rtol=0, atol=1e-5)
    assert np.array_equal(embedded.qvel[:, 6:], np.load(data / "g1-moves/npz/B_Fence1.npz")["joint_vel"])


def test_the_real_holosoma_clip_is_read_and_the_real_kimodo_npz_is_refused(data):
    stored = np.load(data / "holosoma/motion_crawl_slope.npz")["joint_pos"]
    assert_allclose(pe.load_motions(data / "holosoma").qpos, reference(pe.Clip("crawl", stored, 50)))
    with pytest.raises(pe.InputError, match="it has no joint angles"):
        pe.load_motions(data / "kimodo")


@pytest.mark.slow
def test_wbc_on_twist2_clips_matches_the_reference_and_only_glitches_fail(data):
    result = score_against(data, "wbc", data / "wbc/policy.onnx", data / "twist2", sim="mujoco")
    assert [clip.name[-3:] for clip in result.failed_clips] == ["004", "009", "010"]
    assert all("teleport" in dict(clip.defects) for clip in result.failed_clips)
    failed = [clip.source for clip in result.failed_clips]
    assert pe.score(data / "wbc/policy.onnx", failed, sim="mujoco", criteria="fall", repeats=1).success_rate == 1
