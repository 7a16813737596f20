"""The clip inside a BeyondMimic or mjlab policy export."""

from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from motion_lib.clip import Clip, check_frames, root_rotation
from motion_lib.errors import InputError
from motion_lib.formats.options import ReadOptions

_OUTPUTS = ("joint_pos", "joint_vel", "body_pos_w", "body_quat_w", "body_lin_vel_w", "body_ang_vel_w")


def read(path: Path, options: ReadOptions) -> Clip:
    """The export stores no frame rate. Its policy was trained on one row a step, with these very velocities."""
    model = load_model(path)
    stored = constants(model)
    tables = {node.output[0]: node.input[0] for node in model.graph.node if node.op_type == "Gather"}
    if not all(tables.get(name) in stored for name in _OUTPUTS):
        raise InputError("it has no embedded clip; pass the clips to score with --motions")
    joint_pos, joint_vel, pos, quat, lin_vel, ang_vel = (stored[tables[name]].astype(np.float64) for name in _OUTPUTS)

    skeleton, described = options.skeleton, metadata(model)
    joint_names, body_names = (described.get(key, "").split(",") for key in ("joint_names", "body_names"))
    if sorted(joint_names) != sorted(skeleton.joint_names) or skeleton.link_names[0] not in body_names:
        raise InputError("its metadata does not name this robot's joints and root body; export it for this robot")
    joints = [joint_names.index(name) for name in skeleton.joint_names]
    root = body_names.index(skeleton.link_names[0])
    qpos = np.hstack([pos[:, root], quat[:, root], joint_pos[:, joints]])
    check_frames(qpos)
    root_ang_vel = root_rotation(qpos).apply(ang_vel[:, root], inverse=True)
    return Clip(
        path.stem, qpos, options.control_fps, np.hstack([lin_vel[:, root], root_ang_vel, joint_vel[:, joints]]), path
    )


def load_model(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise InputError(f"it cannot be read as ONNX ({error}); export it again") from None
    if not model.graph.node:
        raise InputError("it holds no ONNX graph; export it again")
    return model


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def constants(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    """The stored tensors by name. Old opsets keep them in Constant nodes, new ones in initialisers."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            tensors[node.output[0]] = node.attribute[0].t
    return {name: numpy_helper.to_array(tensor) for name, tensor in tensors.items()}
