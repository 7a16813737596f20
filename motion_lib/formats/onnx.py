"""The clip inside a policy export of BeyondMimic, mjlab or holosoma."""

import json
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper
from scipy.spatial.transform import Rotation

from motion_lib.clip import check_frames, root_rotation
from motion_lib.errors import InputError
from motion_lib.formats.recording import Recording, check_size, numbers, stored_names
from motion_lib.options import ReadOptions
from motion_lib.skeleton import ROOT_QPOS

_BEYONDMIMIC_TABLES = {"joint_pos", "joint_vel", "body_pos_w", "body_quat_w", "body_lin_vel_w", "body_ang_vel_w"}
_HOLOSOMA_TABLES = {"joint_pos", "joint_vel", "ref_pos_xyz", "ref_quat_xyzw"}
_HOLOSOMA_BODY = "torso_link"


def read(path: Path, options: ReadOptions) -> list[Recording]:
    """The export stores no frame rate. Its policy was trained on one row a step, with these very velocities."""
    check_size(path)
    model = load_model(path)
    stored = constants(model)
    gathers = (node for node in model.graph.node if node.op_type == "Gather" and node.input and node.output)
    tables = {node.output[0]: stored[node.input[0]] for node in gathers if node.input[0] in stored}
    if tables.keys() >= _BEYONDMIMIC_TABLES:
        joint_names, qpos, root_vel = _beyondmimic(tables, metadata(model), options)
    elif tables.keys() >= _HOLOSOMA_TABLES:
        joint_names, qpos, root_vel = _holosoma(tables, metadata(model), options)
    else:
        raise InputError("it has no embedded clip; pass the clips to score with --motions")
    qvel = np.hstack([root_vel, numbers(tables, "joint_vel", len(qpos), len(joint_names))])
    root_pos, root_quat, joint_pos = np.hsplit(qpos, [3, ROOT_QPOS])
    embedded = Recording(
        "ONNX",
        root_pos,
        root_quat,
        joint_pos,
        options.control_fps,
        "wxyz",
        None,
        joint_names,
        qvel=qvel,
        is_quat_order_certain=True,
    )
    return [embedded]


def _beyondmimic(
    tables: dict[str, np.ndarray], described: dict[str, str], options: ReadOptions
) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
    """The joints' names, `qpos` with the joints in that order, and the root's part of `qvel`."""
    joint_names, body_names = (described.get(key, "").split(",") for key in ("joint_names", "body_names"))
    if "joint_names" not in described or options.skeleton.link_names[0] not in body_names:
        raise InputError("its metadata does not name this robot's joints and root body; export it for this robot")
    joint_pos = numbers(tables, "joint_pos", "frames", len(joint_names))
    root = body_names.index(options.skeleton.link_names[0])
    pos, quat, lin_vel, ang_vel = (
        numbers(tables, f"body_{name}_w", len(joint_pos), len(body_names), width)[:, root].astype(np.float64)
        for name, width in (("pos", 3), ("quat", 4), ("lin_vel", 3), ("ang_vel", 3))
    )
    qpos = np.hstack([pos, quat, joint_pos])
    check_frames(qpos)
    return tuple(joint_names), qpos, np.hstack([lin_vel, root_rotation(qpos).apply(ang_vel, inverse=True)])


def _holosoma(
    tables: dict[str, np.ndarray], described: dict[str, str], options: ReadOptions
) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
    """As `_beyondmimic`. Only the torso's pose is stored, so the root's is found by going back through the waist."""
    try:
        joint_names = stored_names({"names": json.loads(described["dof_names"])}, "names") or ()
    except (KeyError, ValueError):
        joint_names = ()
    skeleton = next((it for it in options.skeletons if set(it.joint_names) <= set(joint_names)), None)
    if skeleton is None or _HOLOSOMA_BODY not in skeleton.link_names:
        raise InputError("its metadata does not name this robot's joints in dof_names; export it for this robot")
    joint_pos = numbers(tables, "joint_pos", "frames", len(joint_names)).astype(np.float64)
    torso_pos = numbers(tables, "ref_pos_xyz", len(joint_pos), 3)
    torso_quat = numbers(tables, "ref_quat_xyzw", len(joint_pos), 4)
    check_frames(np.hstack([torso_pos, torso_quat, joint_pos]))

    poses = skeleton.link_poses(joint_pos[:, [joint_names.index(name) for name in skeleton.joint_names]])
    offset, quat = (part[:, skeleton.link_names.index(_HOLOSOMA_BODY)] for part in poses)
    rotation = Rotation.from_quat(torso_quat.astype(np.float64)) * Rotation.from_quat(quat, scalar_first=True).inv()
    root_pos = torso_pos - rotation.apply(offset)
    turned = np.vstack([np.zeros(3), (rotation[:-1].inv() * rotation[1:]).as_rotvec().cumsum(axis=0)])
    root_vel = np.gradient(np.hstack([root_pos, turned]), 1 / options.control_fps, axis=0)
    return joint_names, np.hstack([root_pos, rotation.as_quat(scalar_first=True), joint_pos]), root_vel


def load_model(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise InputError(f"it cannot be read as ONNX ({error}); export it again") from None
    if not model.graph.node:
        raise InputError("it holds no ONNX graph; export it again")
    return model


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    """Protobuf gives bytes for an entry that is not UTF-8. Those are left out."""
    return {entry.key: entry.value for entry in model.metadata_props if isinstance(entry.value, str)}


def constants(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    """The stored tensors by name. Old opsets keep them in Constant nodes, new ones in initialisers."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    try:
        for node in model.graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                tensors[node.output[0]] = node.attribute[0].t
            elif node.op_type == "Identity" and node.input[0] in tensors:  # Torch stores equal tensors once.
                tensors[node.output[0]] = tensors[node.input[0]]
        return {name: numpy_helper.to_array(tensor) for name, tensor in tensors.items()}
    except (ValueError, TypeError, LookupError):
        raise InputError("one of its stored tensors is damaged; export it again") from None
