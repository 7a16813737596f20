"""A G1 with 23 joints, written as robot makers write MJCF."""

from pathlib import Path

import mujoco

import protomotions_eval as pe
from tests.support.policy_writers import save_yaml

G1_FILE = Path(pe.__file__).parent / "model/g1.xml"
KEPT = [
    i
    for i, name in enumerate(pe.g1().joint_names)
    if not any(it in name for it in ("waist_roll", "waist_pitch", "wrist_pitch", "wrist_yaw"))
]
DESCRIPTION = {
    "anchor": "torso_link",
    "tracked_bodies": ["pelvis", "left_knee_link", "right_elbow_link"],
    "feet": ["left_ankle_roll_link", "right_ankle_roll_link"],
    "stiffness": {".*(hip|knee).*": 150, ".*": 40},
    "damping": 2,
}


def small_spec():
    spec = mujoco.MjSpec.from_file(str(G1_FILE))
    names = [pe.g1().joint_names[i] for i in KEPT]
    for element in [*spec.actuators, spec.geom("floor"), *(it for it in spec.joints[1:] if it.name not in names)]:
        spec.delete(element)
    for name in reversed(names):
        spec.add_actuator(target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT, ctrlrange=[-30, 30])
    return spec


def write_robot(folder, spec=None, **changes):
    (folder / "small.xml").write_text((spec or small_spec()).to_xml())
    save_yaml(folder / "small.yaml", DESCRIPTION | changes)
    return folder / "small.xml"
