"""A clip as each tool saves it. Bodies come from MuJoCo and the orders are spelt out, so no reader is involved."""

import enum
import json
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import torch
from onnx import helper, numpy_helper, save
from safetensors.numpy import save_file
from scipy.spatial.transform import Rotation

import protomotions_eval as pe
from tests.support.helpers import STANDING, posed

# isaac[i] = mujoco[ISAAC[i]]
ISAAC = [0, 6, 12, 1, 7, 13, 2, 8, 14, 3, 9, 15, 22, 4, 10, 16, 23, 5, 11, 17, 24, 18, 25, 19, 26, 20, 27, 21, 28]
ISAAC_BODIES = [0, *(joint + 1 for joint in ISAAC)]
SONIC_BODIES = [0, 4, 10, 18, 5, 11, 19, 9, 16, 22, 28, 17, 23, 29]
XYZW = [1, 2, 3, 0]


class StateConversion(enum.Enum):
    COMMON = "common"


def dancing(seed=0, seconds=1.2, fps=50.0):
    """A smooth motion of time alone, with its feet on the floor and its joints within their limits."""
    rng = np.random.default_rng(seed)
    time = np.arange(round(seconds * fps) + 1)[:, None] / fps
    wave = np.sin(time * rng.uniform(1, 4, 34) + rng.uniform(0, 6, 34))
    qpos = np.tile(STANDING, (len(time), 1))
    qpos[:, :2] = rng.uniform(-2, 2, 2) + 0.03 * wave[:, :2]
    turn = Rotation.from_rotvec([0, 0, rng.uniform(1, 2.5)]) * Rotation.from_rotvec(0.05 * wave[:, 2:5])
    qpos[:, 3:7] = turn.as_quat(scalar_first=True)
    qpos[:, 7:] += 0.1 * wave[:, 5:]
    return pe.Clip(f"dance{seed}", qpos, fps)


def y_up(clip, with_rotation=True):
    turn, qpos = Rotation.from_euler("x", -90, degrees=True), clip.qpos.copy()
    qpos[:, :3] = turn.apply(qpos[:, :3] - [*qpos[0, :2], 0])
    if with_rotation:
        qpos[:, 3:7] = (turn * Rotation.from_quat(qpos[:, 3:7], scalar_first=True)).as_quat(scalar_first=True)
    return pe.Clip(clip.name, qpos, clip.fps)


def bodies(qpos):
    """Positions [frames, 30, 3] and wxyz quaternions [frames, 30, 4], in MuJoCo's order."""
    poses = [(data.xpos[1:].copy(), data.xquat[1:].copy()) for data in map(posed, qpos)]
    return tuple(map(np.array, zip(*poses, strict=True)))


def csv_rows(clip, order="xyzw", joints=slice(None)):
    quat = clip.qpos[:, 3:7]
    return np.hstack([clip.qpos[:, :3], quat[:, XYZW] if order == "xyzw" else quat, clip.qpos[:, 7:][:, joints]])


def write_csv(clip, path, order="xyzw", joints=slice(None), header=()):
    np.savetxt(path, csv_rows(clip, order, joints), delimiter=",", header=",".join(header), comments="")


def write_bones_seed(clip, path):
    # Yaw, pitch and roll about the moving axes are roll, pitch and yaw about the fixed ones.
    angles = Rotation.from_quat(clip.qpos[:, 3:7], scalar_first=True).as_euler("ZYX")[:, ::-1]
    columns = [np.arange(len(angles)), 100 * clip.qpos[:, :3], np.degrees(angles), np.degrees(clip.qpos[:, 7:])]
    root = [f"root_{kind}{axis}" for kind in ("translate", "rotate") for axis in "XYZ"]
    header = ",".join(["Frame", *root, *(f"{name}_dof" for name in pe.g1().joint_names)])
    np.savetxt(path, np.column_stack(columns), delimiter=",", header=header, comments="")


def npz_fields(clip, joints=slice(None), links=slice(None)):
    """The stored velocities are nonsense, and readers must ignore them."""
    pos, quat = (array[:, links] for array in bodies(clip.qpos))
    joint_pos = clip.qpos[:, 7:][:, joints]
    fields = {"joint_pos": joint_pos, "joint_vel": joint_pos + 9, "body_pos_w": pos, "body_quat_w": quat}
    fields |= {"body_lin_vel_w": pos + 9, "body_ang_vel_w": pos - 9}
    return {key: array.astype(np.float32) for key, array in fields.items()} | {"fps": np.array([clip.fps])}


def write_npz(clip, path, joints=slice(None), links=slice(None), **changes):
    np.savez(path, **npz_fields(clip, joints, links) | changes)


def write_holosoma(clip, path):
    pos, quat = bodies(clip.qpos)
    names = {"joint_names": pe.g1().joint_names, "body_names": ["world", *pe.g1().link_names]}
    world = {"body_pos_w": np.insert(pos, 0, 0, axis=1), "body_quat_w": np.insert(quat, 0, [1, 0, 0, 0], axis=1)}
    write_npz(clip, path, joint_pos=clip.qpos, **world, **names)


def motion_fields(clip):
    """The file has 33 bodies, with a head at index 1 and hands at 24 and 32."""
    pos, quat = bodies(clip.qpos)
    links = [0, 0, *range(1, 23), 22, *range(23, 30), 29]
    pos, quat = pos[:, links], quat[:, links][..., XYZW]
    pos[:, [1, 24, 32], 2] += 0.4, 0.12, 0.12
    arrays = {"dof_pos": clip.qpos[:, 7:], "rigid_body_pos": pos, "rigid_body_rot": quat}
    return {key: torch.tensor(array, dtype=torch.float32) for key, array in arrays.items()}


def write_motion(clip, path, **changes):
    torch.save(motion_fields(clip) | {"fps": clip.fps, "state_conversion": StateConversion.COMMON} | changes, path)


def write_protomotions_library(clips, path, **changes):
    fields, frames = [motion_fields(clip) for clip in clips], torch.tensor([len(clip.qpos) for clip in clips])
    keys = {"gts": "rigid_body_pos", "grs": "rigid_body_rot", "dps": "dof_pos"}
    library = {short: torch.cat([clip[key] for clip in fields]) for short, key in keys.items()}
    library |= {"length_starts": frames.cumsum(0) - frames, "motion_num_frames": frames}
    library |= {"motion_dt": torch.tensor([1 / clip.fps for clip in clips]), "motion_weights": torch.ones(len(clips))}
    torch.save(library | {"motion_files": tuple(f"data/{clip.name}.motion" for clip in clips)} | changes, path)


def write_gmr(clip, path, order="xyzw", protocol=4, **changes):
    root_pos, root_rot, dof_pos = np.hsplit(csv_rows(clip, order), [3, 7])
    at_origin = np.hstack([np.tile([0, 0, 0, 1, 0, 0, 0], (len(dof_pos), 1)), dof_pos])
    fields = {"fps": np.float64(clip.fps), "root_pos": root_pos, "root_rot": root_rot, "dof_pos": dof_pos.copy()}
    fields |= {"local_body_pos": bodies(at_origin)[0], "link_body_list": list(pe.g1().link_names)}
    Path(path).write_bytes(pickle.dumps(fields | changes, protocol))


def write_mimickit(clip, path):
    rotvec = Rotation.from_quat(clip.qpos[:, 3:7], scalar_first=True).as_rotvec()
    frames = np.hstack([clip.qpos[:, :3], rotvec, clip.qpos[:, 7:]]).tolist()
    Path(path).write_bytes(pickle.dumps({"fps": round(clip.fps), "loop_mode": 0, "frames": frames}))


def write_sonic(clip, path, indexes=SONIC_BODIES):
    path.mkdir()
    pos, quat = (array[:, ISAAC_BODIES][:, indexes] for array in bodies(clip.qpos))
    joint_pos = clip.qpos[:, 7:][:, ISAAC]
    for name, array in {"joint_pos": joint_pos, "joint_vel": joint_pos, "body_pos": pos, "body_quat": quat}.items():
        rows = array.reshape(len(array), -1)
        header = ",".join(f"{name}_{column}" for column in range(rows.shape[1]))
        np.savetxt(path / f"{name}.csv", rows, "%.9f", ",", header=header, comments="")
    (path / "metadata.txt").write_text(f"Metadata for: {path.name}\n\nBody part indexes:\n{np.array(indexes)}\n")


def write_onnx(path, tables, described):
    """A graph that only looks up rows, as the clip's part of an export does."""
    stored = [numpy_helper.from_array(array.astype(np.float32), f"{name}_table") for name, array in tables.items()]
    # Torch reaches a table that equals another through such a node.
    nodes = [helper.make_node("Identity", ["shared"], [stored[0].name])]
    stored[0].name = "shared"
    nodes += [helper.make_node("Gather", [f"{name}_table", "row"], [name]) for name in tables]
    model = helper.make_model(helper.make_graph(nodes, "clip", [], [], stored))
    helper.set_model_props(model, described)
    save(model, path)


def write_beyondmimic_onnx(clip, path):
    tables = npz_fields(clip, ISAAC, ISAAC_BODIES)
    del tables["fps"]
    joints, links = np.take(pe.g1().joint_names, ISAAC), np.take(pe.g1().link_names, ISAAC_BODIES)
    write_onnx(path, tables, {"joint_names": ",".join(joints), "body_names": ",".join(links)})


def write_holosoma_onnx(clip, path):
    pos, quat = (array[:, 15] for array in bodies(clip.qpos))
    joint_pos = clip.qpos[:, 7:]
    tables = {"joint_pos": joint_pos, "joint_vel": joint_pos + 9, "ref_pos_xyz": pos, "ref_quat_xyzw": quat[:, XYZW]}
    write_onnx(path, tables, {"dof_names": json.dumps(pe.g1().joint_names)})


WRITERS = {
    "unitree.csv": write_csv,
    "kimodo.csv": partial(write_csv, order="wxyz"),
    "bones.csv": write_bones_seed,
    "mjlab.npz": write_npz,
    "isaac.npz": partial(write_npz, joints=ISAAC, links=ISAAC_BODIES),
    "isaac_joints_only.npz": partial(write_npz, joints=ISAAC),
    "holosoma.npz": write_holosoma,
    "single.motion": write_motion,
    "library.pt": lambda clip, path: write_protomotions_library([clip], path),
    "gmr.pkl": write_gmr,
    "gmr_without_bodies.pkl": partial(write_gmr, local_body_pos=None, link_body_list=None),
    "mimickit.pkl": write_mimickit,
    "sonic": write_sonic,
    "sonic_root_only": partial(write_sonic, indexes=[0]),
    "beyondmimic.onnx": write_beyondmimic_onnx,
    "holosoma.onnx": write_holosoma_onnx,
}


def write(clip, folder, name):
    """Saves the clip in the format of one of `WRITERS`, and returns its path."""
    WRITERS[name](clip, folder / name)
    return folder / name


def write_dances(folder, count):
    """Writes the clips as npz files, which need no flags."""
    folder.mkdir(exist_ok=True)
    clips = [dancing(seed, seconds=0.2 + 0.02 * seed) for seed in range(count)]
    for clip in clips:
        write_npz(clip, folder / f"{clip.name}.npz")
    return clips


def write_version_1(library, path, reading="npz"):
    """A packed library as releases 0.1.0 and 0.2.0 wrote it. Their saved rollouts have no reading."""
    clips = [(clip.name, clip.digest, clip.aliases, clip.defects, reading) for clip in library.clips]
    index = json.dumps({"fps": library.fps, "joint_names": pe.g1().joint_names, "clips": clips})
    tensors = {"qpos": library.qpos, "qvel": library.qvel, "steps": library.steps, "weights": library.weights}
    tensors |= {"has_qvel": library.qvel_starts >= 0, "index": np.frombuffer(index.encode(), np.uint8)}
    save_file(tensors, path, {"motionlib_version": "1"})


def reference(clip):
    """Returns the frames that a library plays for a clip that is given in memory."""
    return pe.MotionLib([clip], 50.0).qpos


def names(library):
    return [clip.name for clip in library.clips]
