"""Bad files get a quick error that names them, and no file runs code."""

import os
import pickle
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import protomotions_eval as pe
from motion_lib.formats import pickles as torch_file
from motion_lib.formats.pickles import StandIn, load_pickle, load_torch
from motion_lib.formats.recording import MAX_CLIP_BYTES
from tests.support import clip_writers as writers
from tests.support.clip_writers import WRITERS, dancing, names, write, y_up
from tests.support.helpers import mlp_policy

CLIP = dancing(seconds=0.2)
FILES = [name for name in WRITERS if not name.startswith("sonic")]


def unchecked(qpos):
    """A clip that `Clip` itself would refuse."""
    clip = dancing(seconds=0.2)
    object.__setattr__(clip, "qpos", qpos)
    return clip


def assert_refused(path, message):
    with pytest.raises(pe.InputError, match=message) as raised:
        pe.load_motions(path, fps=50)
    (line,) = str(raised.value).splitlines()
    assert line.startswith(str(path))


@pytest.mark.parametrize("name", WRITERS)
def test_nan_is_refused_with_its_frame(tmp_path, name):
    qpos = CLIP.qpos.copy()
    qpos[4, 20] = np.nan
    assert_refused(write(unchecked(qpos), tmp_path, name), "frame 4 holds NaN")


def test_nan_can_be_trimmed_away(tmp_path):
    qpos = CLIP.qpos.copy()
    qpos[0] = np.nan
    assert pe.load_motions(write(unchecked(qpos), tmp_path, "unitree.csv"), fps=50, trim_start=1).steps == 9
    with pytest.raises(pe.InputError, match="trimming 10 of its 11 frames"):
        pe.load_motions(tmp_path, fps=50, trim_start=1, trim_end=9)


@pytest.mark.parametrize("name", WRITERS)
def test_one_frame_is_refused(tmp_path, name):
    assert_refused(write(unchecked(CLIP.qpos[:1]), tmp_path, name), "a clip needs at least 2")


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(("columns", "factor", "fix"), [(slice(7, None), 57.3, "degrees"), (slice(3), 100, "metres")])
def test_wrong_units_are_refused(tmp_path, name, columns, factor, fix):
    qpos = CLIP.qpos.copy()
    qpos[:, columns] *= factor
    assert_refused(write(unchecked(qpos), tmp_path, name), f"convert.* {fix}")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("share", [0, 0.55])
def test_an_empty_or_truncated_file_is_refused(tmp_path, name, share):
    path = write(CLIP, tmp_path, name)
    os.truncate(path, int(share * path.stat().st_size) // 7 * 7)
    assert_refused(path, "; ")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("unitree.csv", {"joints": slice(23)}, "it has 30 columns; expected 36"),
        ("mjlab.npz", {"joints": slice(23)}, "it has 23 joints and the robot has 29"),
        ("mjlab.npz", {"joint_pos": CLIP.qpos[:5, 7:]}, "its arrays have 5 to 11 frames"),
        ("mjlab.npz", {"body_quat_w": np.zeros((11, 30, 3))}, r"body_quat_w has shape \[11, 30, 3\]"),
        ("mjlab.npz", {"fps": 0}, "the frame rate is 0"),
        ("gmr.pkl", {"root_pos": np.full((11, 3), 1e300)}, "frame 0 holds a value over"),
        ("gmr.pkl", {"fps": "fast"}, "fps is not an array of numbers"),
        ("gmr.pkl", {"dof_pos": [[0.0] * 29, [0.0]]}, "dof_pos is not an array of numbers"),
        ("gmr.pkl", {"dof_pos": [[0.0] * 20_000] * 20_000}, "dof_pos unpacks to more than the limit"),
        ("single.motion", {"dof_pos": torch.zeros(11, 69)}, "it has 69 joints"),
        ("single.motion", {"dof_pos": torch.zeros(1).expand(11, 10**9)}, "unpacks to more than the limit"),
    ],
)
def test_wrong_shapes_and_values_are_refused(tmp_path, name, changes, message):
    WRITERS[name](CLIP, tmp_path / name, **changes)
    assert_refused(tmp_path / name, message)


def test_a_sonic_folder_that_lacks_a_table_names_it(tmp_path):
    (write(CLIP, tmp_path, "sonic") / "joint_pos.csv").unlink()
    assert_refused(tmp_path, "sonic: joint_pos.csv: No such file")


@pytest.mark.parametrize("name", WRITERS)
def test_a_y_up_clip_is_refused_for_its_axis(tmp_path, name):
    assert_refused(write(y_up(CLIP), tmp_path, name), "its up axis is y")


@pytest.mark.parametrize(
    ("clip", "message"),
    [
        (y_up(CLIP), "its up axis is y"),
        (y_up(CLIP, with_rotation=False), "its up axis is y"),
        (pe.Clip("zero", CLIP.qpos * (np.arange(36) > 2), 50), "its root position is all zero"),
        (pe.Clip("flat", CLIP.qpos * (np.arange(36) != 2) - 5 * np.eye(36)[1], 50), "never rises above the floor"),
    ],
)
def test_a_clip_that_is_not_on_the_floor_is_an_error_and_no_failure(tmp_path, clip, message):
    for name in ("sonic", "sonic_root_only", "unitree.csv"):
        assert_refused(write(clip, tmp_path, name), message)
    with pytest.raises(pe.InputError, match=f"{clip.name}: .*{message}"):
        pe.score(mlp_policy(), [clip], sim="mujoco")


@pytest.mark.slow
@given(st.integers(0, 10**6))
def test_a_robot_that_stands_y_up_on_the_spot_is_not_taken_for_one_that_lies(seed):
    with pytest.raises(pe.InputError, match="its up axis is y"):
        pe.MotionLib([y_up(dancing(seed))], 50.0, pe.g1())


@pytest.mark.parametrize("height", [-0.2, 0.0, 0.5])
@pytest.mark.parametrize("y", [0.15, 0.8])
def test_a_z_up_clip_is_not_taken_for_y_up_wherever_it_stands(height, y):
    qpos = CLIP.qpos.copy()
    qpos[:, 1:3] += y - qpos[0, 1], height
    assert pe.MotionLib([pe.Clip("a", qpos, 50)], 50.0, pe.g1()).steps == 10


def test_a_robot_that_lies_along_y_is_not_taken_for_y_up():
    qpos = y_up(CLIP).qpos
    offsets = writers.bodies(qpos)[0]
    qpos[:, 2] += 0.05 - offsets[..., 2].min(axis=1)
    assert pe.MotionLib([pe.Clip("lying", qpos, 50)], 50.0, pe.g1()).clips[0].defects == ()


def test_the_real_y_up_walk_is_refused_and_the_floating_one_is_flagged(data):
    assert_refused(data / "cases/walk_y_up.pkl", "its up axis is y")
    kinds = [dict(pe.load_motions(data / f"cases/{name}.pkl").clips[0].defects) for name in ("walk", "walk_floating")]
    assert list(map(list, kinds)) == [[], ["floating"]]


class Payload:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("name", ["gmr.pkl", "single.motion"])
@pytest.mark.parametrize("function", [os.mkdir, exec])
def test_a_pickle_that_would_run_code_is_refused(tmp_path, name, function):
    marker = tmp_path / "ran"
    payload = Payload(function, (str(marker) if function is os.mkdir else f"open({str(marker)!r}, 'w').close()",))
    WRITERS[name](CLIP, tmp_path / name, note=payload)
    assert_refused(tmp_path / name, "would run code")
    assert not marker.exists()
    # The control: an ordinary load does run it.
    pickle.loads(pickle.dumps(payload))
    assert marker.exists()


def test_a_pickle_cannot_ask_for_memory_that_it_does_not_fill(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.EMPTY_DICT + pickle.LONG_BINPUT + (10**6).to_bytes(4, "little") + b".")
    assert_refused(tmp_path / "a.pkl", "a memo index is out of range")


def test_a_joblib_file_is_told_how_to_be_saved(tmp_path):
    joblib.dump({"fps": 30, "root_pos": CLIP.qpos[:, :3]}, tmp_path / "a.pkl")
    assert_refused(tmp_path / "a.pkl", "not joblib")


def test_functions_of_other_packages_are_not_called(tmp_path):
    content = {"saved": Payload(np.save, (str(tmp_path / "ran.npy"), 1)), "steps": np.arange(3), "rate": np.float32(2)}
    torch.save(content, tmp_path / "a.pt")
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content))
    for loaded in (load_torch(tmp_path / "a.pt"), load_pickle(tmp_path / "a.pkl")):
        assert (type(loaded["saved"]), loaded["steps"].tolist(), loaded["rate"]) == (StandIn, [0, 1, 2], 2)
    assert not (tmp_path / "ran.npy").exists()


@pytest.mark.parametrize("name", ["mjlab.npz", "single.motion"])
@pytest.mark.slow
def test_an_archive_that_expands_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(torch_file, "MAX_TORCH_BYTES", MAX_CLIP_BYTES)
    path = write(CLIP, tmp_path, name)
    with (
        zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("a/data/9", "w") as file,
    ):
        for _ in range(MAX_CLIP_BYTES >> 24):
            file.write(bytes(2**24))
    assert_refused(path, "it unpacks to 512 MiB and the limit is 512 MiB")


@pytest.mark.parametrize("name", ["a.csv", "a.pkl", "a.onnx", "a.yaml"])
def test_a_file_past_the_limit_is_refused_unread(tmp_path, name):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, MAX_CLIP_BYTES + 1)
    assert_refused(tmp_path / name, "larger than the limit")


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("intact")
    pe.pack(write(CLIP, folder, "mjlab.npz"), folder / "a.motionlib")
    return [folder / "a.motionlib", *(write(CLIP, folder, name) for name in FILES)]


@settings(max_examples=200)
@pytest.mark.slow
@given(st.data(), st.lists(st.tuples(st.floats(0, 1), st.binary(min_size=1, max_size=3)), min_size=1, max_size=3))
def test_a_damaged_file_gives_a_sound_clip_or_names_itself(intact, data, damage):
    original = data.draw(st.sampled_from(intact))
    content = bytearray(original.read_bytes())
    for place, noise in damage:
        # The position is cubed, because the structure of most files is at their start.
        start = int(place**3 * len(content))
        content[start : start + len(noise)] = noise
    path = original.with_stem("damaged")
    path.write_bytes(content)
    try:
        library = pe.load_motions(path, fps=50)
        qpos = library.qpos  # A packed library's frames are checked when they are first used.
    except pe.InputError as error:
        assert str(error).startswith(str(path))
    else:
        assert qpos.shape == (library.steps.sum() + len(library), 36)
        assert np.isfinite(qpos).all()


def test_one_run_lists_every_bad_file_and_none_is_skipped_unasked(tmp_path, caplog):
    writers.write_dances(tmp_path, 2)
    for name in ("a.csv", "b.npz", "c.pkl"):
        Path(tmp_path, name).write_text("broken")
    writers.write_protomotions_library([dancing(7), unchecked(CLIP.qpos[:1])], tmp_path / "d.pt")
    paths = [tmp_path, tmp_path / "missing.npz"]
    with pytest.raises(pe.InputError) as raised:
        pe.load_motions(paths)
    heading, *lines = str(raised.value).splitlines()
    assert heading.startswith("5 files cannot be used")
    blamed = [Path(line.partition(": ")[0]).name for line in lines]
    assert blamed == ["missing.npz", "a.csv", "b.npz", "c.pkl", "d.pt, clip dance0"]

    library = pe.load_motions(paths, skip_bad=True)
    assert names(library) == ["dance0", "dance1", "dance7"]
    assert [f"- {problem}" for problem in library.skipped] == lines
    assert len(caplog.records) == 5
    with pytest.raises(pe.InputError, match="no rows of numbers"):
        pe.load_motions(tmp_path / "a.csv", skip_bad=True)
