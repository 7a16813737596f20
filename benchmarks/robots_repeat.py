"""Scores variants of the G1 in several batches on a GPU, and fails if one that claims to repeat does not."""

import argparse
import itertools
import tempfile
from pathlib import Path

import mujoco
import numpy as np
import torch

import protomotions_eval as pe
from motion_lib.demo import demo_clips

G1_FOLDER = Path(pe.__file__).with_name("model")
CHANGES = ("none", "elliptic", "friction-loss", "meshes", "roomy")


def write_variant(folder: Path, joints: int, change: str) -> Path:
    """A G1 that has lost arm joints, or gained hinged fingers on its wrists, until it has this many joints."""
    spec = mujoco.MjSpec.from_file(str(G1_FOLDER / "g1.xml"))
    for actuator in list(spec.actuators)[joints:]:
        joint = spec.joint(actuator.target)
        spec.delete(actuator)
        spec.delete(joint)
    for index, side in zip(range(joints - 29), itertools.cycle(("left", "right")), strict=False):
        finger, link = divmod(index // 2, 3)
        parent = spec.body(f"finger_{index - 2}" if link else f"{side}_wrist_yaw_link")
        body = parent.add_body(name=f"finger_{index}", pos=[0.03, 0, 0] if link else [0.14, 0, 0.02 * finger - 0.03])
        body.add_joint(name=body.name, axis=[0, 0, 1], range=[-1, 1], armature=0.001)
        body.add_geom(size=[0.008, 0, 0], mass=0.03)
        servo = spec.add_actuator(target=body.name, trntype=mujoco.mjtTrn.mjTRN_JOINT, forcerange=[-1, 1])
        servo.set_to_position(kp=2, kv=0.1)
    if change == "elliptic":
        spec.option.cone = mujoco.mjtCone.mjCONE_ELLIPTIC
    if change == "friction-loss":
        for joint in spec.joints[1:]:
            joint.frictionloss = 0.1
    if change == "meshes":
        spec.add_mesh(name="lump", uservert=np.random.default_rng(0).normal(0, 0.04, 60))
        for name in ("pelvis", "torso_link", "left_knee_link", "right_knee_link", "left_elbow_link"):
            spec.body(name).add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname="lump", pos=[0.05, 0, 0])
    (folder / "g1.xml").write_text(spec.to_xml())
    (folder / "g1.yaml").write_text((G1_FOLDER / "g1.yaml").read_text())
    return folder / "g1.yaml"


class Limp(torch.nn.Module):
    """Holds the reference's angles without balancing, so that the robot falls and makes many contacts."""

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        return 0 * observation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("joints", type=int)
    parser.add_argument("change", choices=CHANGES)
    parser.add_argument("--repeats", type=int, default=600)
    parser.add_argument("--num-envs", type=int, nargs="+", default=[4200, 4200, 1000, 300])
    arguments = parser.parse_args()

    width = 7 + arguments.joints
    clips = [pe.Clip(it.name, np.pad(it.qpos, ((0, 0), (0, 64)))[:, :width], it.fps) for it in demo_clips(pe.g1())[:7]]
    policy = pe.Policy(Limp(), pe.Contract(observations=["joint_pos"], action_mode="reference_residual"))
    settings = {"sim": "warp", "mode": "execution", "repeats": arguments.repeats, "max_steps": 100}
    settings |= {"stop_at_failure": False, "room": {"constraints": 1024} if arguments.change == "roomy" else {}}
    with tempfile.TemporaryDirectory() as folder:
        robot = write_variant(Path(folder), arguments.joints, arguments.change)
        results = [pe.score(policy, clips, robot=robot, num_envs=envs, **settings) for envs in arguments.num_envs]
    first, *others = (result.episodes.metrics["gt_error"].sums for result in results)
    differing = [int((first != other).sum()) for other in others]
    claims = all(result.provenance["repeatable"] for result in results)
    redone = results[0].effort.episodes_redone
    print(f"| {arguments.joints} | {arguments.change} | {claims} | {differing} of {len(first):,} | {redone:,} |")
    if claims and any(differing):
        raise SystemExit("it claims to repeat, and does not")


if __name__ == "__main__":
    main()
