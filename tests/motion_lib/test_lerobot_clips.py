"""Datasets as clips. These are written with pyarrow alone; test_lerobot_datasets.py reads LeRobot's own."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import protomotions_eval as pe
from protomotions_eval.model.motions import save_library
from tests.support.helpers import swaying

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

ISAAC = [0, 6, 12, 1, 7, 13, 2, 8, 14, 3, 9, 15, 22, 4, 10, 16, 23, 5, 11, 17, 24, 18, 25, 19, 26, 20, 27, 21, 28]
NAMES = [
    *(f"action.root_ref_base_local_xy_delta.{axis}" for axis in "xy"),
    "action.root_z",
    *(f"action.root_ref_rot6d.{i}" for i in range(6)),
    *(f"action.joint_pos.{pe.g1().joint_names[i]}" for i in ISAAC),
    "action.hand_binary.left",
    "action.hand_binary.right",
]


def semantic_v3(qpos):
    turns = Rotation.from_quat(qpos[:, 3:7], scalar_first=True)
    steps = turns.inv().apply(np.diff(qpos[:, :3], axis=0, prepend=qpos[:1, :3]))
    rot6d = turns.as_matrix()[:, :, :2].reshape(-1, 6)
    return np.hstack([steps[:, :2], qpos[:, 2:3], rot6d, qpos[:, 7:][:, ISAAC], np.zeros((len(qpos), 2))])


def write_dataset(folder, episodes, fps=50, names=NAMES):
    """Writes a dataset whose two files split an episode between them."""
    table = pyarrow.table(
        {
            "action": pyarrow.array(list(np.concatenate(episodes, dtype=np.float32))),
            "episode_index": np.concatenate([np.full(len(rows), i) for i, rows in enumerate(episodes)]),
            "frame_index": np.concatenate([np.arange(len(rows)) for rows in episodes]),
        }
    )
    (folder / "data/chunk-000").mkdir(parents=True)
    for i, part in enumerate((table[:5], table[5:])):
        parquet.write_table(part, folder / f"data/chunk-000/file-00{i}.parquet")
    (folder / "meta").mkdir()
    info = {"fps": fps, "total_frames": len(table), "features": {"action": {"names": names}}}
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


@given(st.integers(0, 1000), st.sampled_from([25, 50]))
def test_semantic_v3_actions_give_back_their_motion(tmp_path_factory, seed, fps):
    clips = [swaying(seed + i, 20 + i, fps, f"episode_00000{i}", rise=0.3) for i in range(2)]
    folder = write_dataset(tmp_path_factory.mktemp("set"), [semantic_v3(clip.qpos) for clip in clips], fps)
    read, expected = pe.load_motions(folder), pe.MotionLib(clips, 50.0)
    assert [clip.name for clip in read.clips] == [clip.name for clip in clips]
    signs = np.sign(np.vecdot(read.qpos[:, 3:7], expected.qpos[:, 3:7]))[:, None]
    np.testing.assert_allclose(np.delete(read.qpos - expected.qpos, np.s_[3:7], axis=1), 0, atol=1e-5)
    np.testing.assert_allclose(signs * read.qpos[:, 3:7], expected.qpos[:, 3:7], atol=1e-5)


def test_datasets_are_found_in_folders_and_their_episodes_can_be_chosen(tmp_path):
    for i, name in enumerate(("kick.v1", "wave")):
        write_dataset(tmp_path / name, [semantic_v3(swaying(2 * i + j, 10).qpos) for j in range(2)])
    write_dataset(tmp_path / "arm", [np.zeros((9, 6))], names=list("abcdef"))
    assert len({clip.name for clip in pe.load_motions(tmp_path).clips}) == 4
    assert [clip.name for clip in pe.load_motions(tmp_path / "wave", only=["*1"]).clips] == ["episode_000001"]
    with pytest.raises(pe.InputError, match="has no poses"):
        pe.load_motions(tmp_path / "arm")


def test_another_folder_with_a_meta_info_file_is_read_as_before(tmp_path):
    save_library(pe.MotionLib([swaying(0, 10)], 50.0), pe.g1().joint_names, tmp_path / "a.motionlib")
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta/info.json").write_text("{}")
    assert len(pe.load_motions(tmp_path)) == 1


def test_a_frame_that_is_no_pose_is_named_and_can_be_trimmed(tmp_path):
    actions = semantic_v3(swaying(0, 10).qpos)
    actions[0] = 0
    write_dataset(tmp_path, [actions])
    with pytest.raises(pe.InputError, match="episode_000000: frame 0 holds NaN"):
        pe.load_motions(tmp_path)
    assert pe.load_motions(tmp_path, trim_start=1).steps.tolist() == [9]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("meta/info.json", b"{", "info.json: expected JSON"),
        ("data/chunk-000/file-001.parquet", b"PAR1", "file-001.parquet: expected Parquet"),
        ("data/chunk-000/file-001.parquet", None, "has 5 frames and meta/info.json says 11"),
    ],
)
def test_a_damaged_dataset_is_refused(tmp_path, file, content, message):
    write_dataset(tmp_path, [semantic_v3(swaying(0, 10).qpos)])
    (tmp_path / file).write_bytes(content) if content else (tmp_path / file).unlink()
    with pytest.raises(pe.InputError, match=message):
        pe.load_motions(tmp_path)
