"""Reads the clip that is embedded in an ONNX export of BeyondMimic, mjlab or holosoma."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper
from onnx.external_data_helper import ExternalDataInfo, load_external_data_for_model, uses_external_data
from scipy.spatial.transform import Rotation

from motion_lib import QuatOrder
from motion_lib.clip import Clip, check_frames, root_rotation
from motion_lib.errors import InputError
from motion_lib.evidence import MIN_BODIES, QUAT_ORDERS, as_wxyz, infer_from_bodies
from motion_lib.formats.recording import Recording, check_size, numbers, stored_names
from motion_lib.options import ReadOptions
from motion_lib.paths import link_chain
from motion_lib.skeleton import ROOT_QPOS, ROOT_QVEL, Skeleton

HOLOSOMA_BODY = "torso_link"
"""The reference body of holosoma's default experiment."""

_BEYONDMIMIC_TABLES = {"joint_pos", "joint_vel", "body_pos_w", "body_quat_w", "body_lin_vel_w", "body_ang_vel_w"}
_HOLOSOMA_TABLES = {"joint_pos", "joint_vel", "ref_pos_xyz", "ref_quat_xyzw"}
# A quaternion order fits if the root's rotation correlates this well with its stored angular velocity.
_MIN_CORRELATION = 0.8


def read(path: Path, options: ReadOptions) -> list[Recording]:
    """Reads the clip at the control rate with its stored velocities, as the export's policy was trained on it."""
    check_size(path)
    model = load_model(path)
    stored = constants(model)
    gathers = (node for node in model.graph.node if node.op_type == "Gather" and node.input and node.output)
    tables = {node.output[0]: stored[node.input[0]] for node in gathers if node.input[0] in stored}
    if tables.keys() >= _BEYONDMIMIC_TABLES:
        return [_beyondmimic(tables, metadata(model), options)]
    if tables.keys() >= _HOLOSOMA_TABLES:
        return [_holosoma(tables, metadata(model), options)]
    raise InputError("it has no embedded clip; pass the clips to score with --motions")


def _beyondmimic(tables: dict[str, np.ndarray], properties: dict[str, str], options: ReadOptions) -> Recording:
    """Reads the tables of BeyondMimic and mjlab. Their quaternions are wxyz, but xyzw from Isaac Lab 3 on."""
    joint_names, body_names = (properties.get(key, "").split(",") for key in ("joint_names", "body_names"))
    if "joint_names" not in properties or options.skeleton.link_names[0] not in body_names:
        raise InputError("its metadata does not name this robot's joints and root body; export it for this robot")
    joint_pos = numbers(tables, "joint_pos", "frames", len(joint_names))
    root = body_names.index(options.skeleton.link_names[0])
    bodies = [
        numbers(tables, f"body_{name}_w", len(joint_pos), len(body_names), width)
        for name, width in (("pos", 3), ("quat", 4), ("lin_vel", 3), ("ang_vel", 3))
    ]
    pos, quat, lin_vel, ang_vel = (table[:, root].astype(np.float64) for table in bodies)
    rows = np.hstack([pos, quat, joint_pos])
    check_frames(rows)
    order = _order_by_bodies(rows, bodies[0], joint_names, options) or _order_by_turning(rows, ang_vel)
    local_ang_vel = root_rotation(as_wxyz(rows, order or "wxyz")).apply(ang_vel, inverse=True)
    qvel = np.hstack([lin_vel, local_ang_vel, numbers(tables, "joint_vel", *joint_pos.shape)])
    recording = Recording.from_qpos("ONNX", rows, options.control_fps, joint_names, qvel=qvel, body_pos=bodies[0])
    return replace(recording, quat_order=order or "wxyz", is_quat_order_certain=order is not None)


def _order_by_bodies(
    rows: np.ndarray, body_pos: np.ndarray, joint_names: list[str], options: ReadOptions
) -> QuatOrder | None:
    """Returns the quaternion order under which kinematics give the stored body positions [frames, bodies, 3]."""
    skeleton = _skeleton_with(joint_names, options)
    if skeleton is None or body_pos.shape[1] < MIN_BODIES:
        return None
    columns = [*range(ROOT_QPOS), *(ROOT_QPOS + joint_names.index(name) for name in skeleton.joint_names)]
    evidence = infer_from_bodies(rows[:, columns], body_pos, False, skeleton)
    if evidence is not None and evidence.joint_order == "isaac":
        raise InputError(
            "its metadata lists the joints in MuJoCo's order, but the bodies of its clip show the angles to be in "
            "Isaac's; export it again, or pass the clip with --motions"
        )
    return None if evidence is None else evidence.quat_order


def _order_by_turning(rows: np.ndarray, ang_vel: np.ndarray) -> QuatOrder | None:
    """Returns the order under which the root turns as its stored world-frame angular velocity [frames, 3] says.

    This is the fallback for an export that has too few bodies, or whose robot's links differ from ours.
    """
    between_frames = ang_vel[1:] + ang_vel[:-1]
    fitting: list[QuatOrder] = []
    for order in QUAT_ORDERS:
        rotation = root_rotation(as_wxyz(rows, order))
        turns = (rotation[1:] * rotation[:-1].inv()).as_rotvec()
        if np.vdot(turns, between_frames) > _MIN_CORRELATION * np.linalg.norm(turns) * np.linalg.norm(between_frames):
            fitting.append(order)
    return fitting[0] if len(fitting) == 1 else None


def _skeleton_with(joint_names: Sequence[str], options: ReadOptions) -> Skeleton | None:
    return next((it for it in options.skeletons if set(it.joint_names) <= set(joint_names)), None)


def _holosoma(tables: dict[str, np.ndarray], properties: dict[str, str], options: ReadOptions) -> Recording:
    """Reads holosoma's tables. They hold only the reference body's pose, so the root's is computed by kinematics."""
    try:
        joint_names = stored_names({"names": json.loads(properties["dof_names"])}, "names") or ()
    except (KeyError, ValueError, RecursionError):
        joint_names = ()
    if (skeleton := _skeleton_with(joint_names, options)) is None:
        raise InputError("its metadata does not name this robot's joints in dof_names; export it for this robot")
    if (body := holosoma_body(properties)) not in skeleton.link_names:
        raise InputError(f"its clip follows the body {body}, which this robot lacks; export it for this robot")
    joint_pos = numbers(tables, "joint_pos", "frames", len(joint_names)).astype(np.float64)
    body_pos = numbers(tables, "ref_pos_xyz", len(joint_pos), 3)
    body_quat = numbers(tables, "ref_quat_xyzw", len(joint_pos), 4)
    check_frames(np.hstack([body_pos, body_quat, joint_pos]))

    poses = skeleton.link_poses(joint_pos[:, [joint_names.index(name) for name in skeleton.joint_names]])
    offset, quat = (part[:, skeleton.link_names.index(body)] for part in poses)
    rotation = Rotation.from_quat(body_quat.astype(np.float64)) * Rotation.from_quat(quat, scalar_first=True).inv()
    root_pos = body_pos - rotation.apply(offset)
    qpos = np.hstack([root_pos, rotation.as_quat(scalar_first=True), joint_pos])
    root_vel = Clip(body, qpos, options.control_fps).velocities()[:, :ROOT_QVEL]
    qvel = np.hstack([root_vel, numbers(tables, "joint_vel", *joint_pos.shape)])
    return Recording.from_qpos("ONNX", qpos, options.control_fps, joint_names, qvel=qvel)


def holosoma_body(properties: dict[str, str]) -> str:
    """Returns the body whose pose a holosoma export embeds, and in whose frame its policy observes the reference."""
    try:
        command = json.loads(properties.get("experiment_config", "{}")).get("command")
        if command is None:
            return HOLOSOMA_BODY
        return str(command["setup_terms"]["motion_command"]["params"]["motion_config"]["body_name_ref"][0])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError("its experiment_config names no body_name_ref; give an export of a tracking task") from None


def load_model(path: Path) -> onnx.ModelProto:
    """Loads the model with its external weights."""
    model = _load_graph(path)
    try:
        load_external_data_for_model(model, str(_weights_folder(model, path)))
    except (onnx.checker.ValidationError, ValueError, TypeError) as error:
        raise InputError(
            f"its external weights cannot be read ({error}); put them beside it as a plain file, or export it again"
        ) from None
    return model


def weight_files(path: Path) -> list[Path]:
    """Returns the files that hold a model's external weights."""
    model = _load_graph(path)
    folder = _weights_folder(model, path)
    return [folder / location for location in _weight_locations(model)]


def _load_graph(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"it cannot be read as ONNX ({error}); export it again") from None
    if not model.graph.node:
        raise InputError("it holds no ONNX graph; export it again")
    return model


def _weight_locations(model: onnx.ModelProto) -> list[Path]:
    tensors = filter(uses_external_data, model.graph.initializer)
    return sorted({Path(ExternalDataInfo(tensor).location) for tensor in tensors})


def _weights_folder(model: onnx.ModelProto, path: Path) -> Path:
    """Finds the external weights. A link's target is searched first: those beside the link may be another model's."""
    locations, folders = _weight_locations(model), [name.parent for name in reversed(link_chain(path.absolute()))]
    return next((folder for folder in folders if all((folder / it).exists() for it in locations)), folders[0])


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    """Returns the metadata entries whose keys are text. Protobuf gives bytes for a key or a value that is not UTF-8.

    Such a value is kept, with U+FFFD for its bad bytes. A setting that is damaged is then refused by name, whereas
    one that is left out would silently take its default.
    """
    entries = ((entry.key, entry.value) for entry in model.metadata_props if isinstance(entry.key, str))
    return {key: value.decode(errors="replace") if isinstance(value, bytes) else value for key, value in entries}


def constants(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    """Returns the stored tensors by name. Old opsets keep them in Constant nodes, new ones in initialisers."""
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
