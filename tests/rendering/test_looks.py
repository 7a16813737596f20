"""How robots are drawn."""

import struct
from itertools import product

import mujoco
import numpy as np
import pytest
from scipy.spatial import ConvexHull

import protomotions_eval as pe
from protomotions_eval.rendering.looks import visual_spec
from protomotions_eval.rendering.replay import ReplayRenderer
from protomotions_eval.runtime.kernels import open_device
from tests.support.helpers import STANDING, swaying
from tests.support.pictures import is_black, is_ghost
from tests.support.robots import small_spec, write_robot

MESH = mujoco.mjtGeom.mjGEOM_MESH
EXTRA_MESHES = ("pelvis_contour_link", "logo_link", "head_link", "left_rubber_hand", "right_rubber_hand")


def write_cube(path, half_size):
    corners = np.array(list(product((-half_size, half_size), repeat=3)))
    faces = [corners[face] for face in ConvexHull(corners).simplices]
    outward = [face if np.linalg.det(face) > 0 else face[::-1] for face in faces]
    path.write_bytes(struct.pack("<80xI", 12) + b"".join(struct.pack("<12x9f2x", *it.ravel()) for it in outward))


def shown(model):
    return (model.geom_group <= 2) & (model.geom_bodyid > 0)


def test_looks_change_no_bit_of_the_physics():
    def trajectory(model):
        data = mujoco.MjData(model)
        data.qpos[:] = swaying(0, 1).qpos[0]
        mujoco.mj_step(model, data, 300)
        return data.qpos.tobytes()

    robot = pe.g1()
    assert trajectory(robot.model) == trajectory(robot.spec().compile()) == trajectory(visual_spec(robot).compile())
    assert robot.model.geom_contype.all() and robot.spec().compile().ngeom == robot.model.ngeom


def test_the_g1s_primitives_are_symmetric_and_as_tall_as_a_g1():
    model = visual_spec(pe.g1()).compile()
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    centres = data.geom_xpos[shown(model)]
    assert not model.nmesh and not model.geom_contype[shown(model)].any()
    assert np.linalg.norm(centres[:, None] - centres * [1, -1, 1], axis=2).min(axis=1).max() < 1e-3
    robot_only, down = np.array([0, 0, 1, 0, 0, 0], np.uint8), np.array([0.0, 0, -1])
    gap = mujoco.mj_ray(model, data, np.array([0.0, 0, 2]), down, robot_only, 1, -1, np.zeros(1, np.int32))
    assert 2 - gap == pytest.approx(1.32, abs=0.01)  # Unitree's figure.


def test_a_folder_of_link_meshes_takes_the_primitives_place(tmp_path):
    for name in (*pe.g1().link_names, *EXTRA_MESHES):
        write_cube(tmp_path / f"{name}.STL", 0.02)
    write_cube(tmp_path / "torso_link_rev_1_0.stl", 0.1)
    model = visual_spec(pe.g1(), tmp_path).compile()
    assert model.geom_type[shown(model)].tolist() == [MESH] * 35
    large = model.geom_bodyid[shown(model) & (model.geom_rbound > 0.1)]
    assert large.tolist() == [model.body("torso_link").id]

    (tmp_path / "right_knee_link.STL").write_text("version https://git-lfs")
    with pytest.raises(pe.InputError, match="right_knee_link"):
        visual_spec(pe.g1(), tmp_path)
    (tmp_path / "right_knee_link.STL").unlink()
    with pytest.raises(pe.InputError, match=r"has no right_knee_link\.STL"):
        visual_spec(pe.g1(), tmp_path)
    with pytest.raises(pe.InputError, match="no such folder"):
        visual_spec(pe.g1(), tmp_path / "elsewhere")


def test_another_robot_without_looks_shows_its_collision_shapes(tmp_path):
    spec = small_spec()
    spec.body("left_ankle_pitch_link").name = "hock"
    for geom in spec.geoms:
        geom.group = 3
    robot = pe.Robot(write_robot(tmp_path, spec))
    assert shown(visual_spec(robot).compile()).sum() == len(spec.geoms)
    with pytest.raises(pe.InputError, match="for the G1's links"):
        visual_spec(robot, tmp_path)


@pytest.mark.slow
def test_a_robots_own_mesh_is_rendered_in_its_colour_and_in_the_ghost(tmp_path):
    write_cube(tmp_path / "crate.stl", 0.3)
    spec = small_spec()
    spec.add_mesh(name="crate", file=str(tmp_path / "crate.stl"))
    spec.body("pelvis").add_geom(type=MESH, meshname="crate", rgba=[0, 1, 0, 1], contype=0, conaffinity=0, group=1)
    robot = pe.Robot(write_robot(tmp_path, spec))
    qpos = robot.model.qpos0[None]
    (frame,) = ReplayRenderer(robot, open_device("cpu")).render(qpos, qpos, 25)
    green = frame.image[..., 1].astype(int) - frame.image[..., 2] > 75
    assert green.sum() > 8000 and is_ghost(frame.image).sum() > green.sum()


@pytest.mark.slow
def test_the_camera_follows_and_each_figure_has_its_own_pose():
    renderer, qpos = ReplayRenderer(pe.g1(), open_device("cpu")), np.tile(STANDING, (3, 1))
    raised, far = qpos.copy(), qpos.copy()
    raised[:, 7 + pe.g1().joint_names.index("left_shoulder_pitch_joint")] = -2.8
    far[:, :2] = 40.25, -7
    still, ghost_waves, robot_waves, drifted = (
        next(renderer.render(*poses, 25)) for poses in [(qpos, qpos), (qpos, raised), (raised, qpos), (qpos, far)]
    )
    left, right = np.s_[:, :320], np.s_[:, 320:]
    assert is_black(still.image[left]).sum() > 300 and not is_black(still.image[right]).any()
    assert is_ghost(still.image[right]).sum() > 3000 > 30 * is_ghost(still.image[left]).sum()
    assert np.array_equal(ghost_waves.image[left], still.image[left])
    assert (is_ghost(ghost_waves.image) != is_ghost(still.image)).sum() > 300
    assert (is_black(robot_waves.image) != is_black(still.image)).sum() > 100
    assert (drifted.image != still.image).mean() < 1e-3

    # A hand is drawn where it is said to be, and the floor shows through the ghost.
    column, row = robot_waves.bodies[pe.g1().body_index("left_rubber_hand")].astype(int)
    assert is_black(robot_waves.image[row - 1 : row + 2, column - 1 : column + 2]).any()
    assert not is_black(still.image[row - 1 : row + 2, column - 1 : column + 2]).any()
    walking = qpos.copy()
    walking[:, 0] = 0, 5, 9.9
    *_, last = renderer.render(walking, walking, fps=0.1)
    assert last.bodies == pytest.approx(still.bodies)
    ghost = is_ghost(last.image) & is_ghost(still.image)
    assert (np.abs(last.image.astype(int) - still.image)[ghost] > 3).mean() > 0.05
