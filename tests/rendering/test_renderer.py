import mujoco
import numpy as np
import torch

from protomotions_eval.rendering.renderer import Renderer
from protomotions_eval.runtime.kernels import open_device

SCENE = """
<mujoco>
  <visual><headlight active="0"/></visual>
  <worldbody>
    <light type="directional" dir="0 0 -1" diffuse="1 1 1" specular="0 0 0"/>
    <camera name="unused" pos="9 9 9"/>
    <camera name="above" pos="0 0 4" fovy="60"/>
    <body><freejoint/><geom name="ball" size="0.3" rgba="1 0 0 1"/></body>
    <body mocap="true"><geom size="0.3" rgba="0 1 0 1" contype="0" conaffinity="0"/></body>
  </worldbody>
</mujoco>
"""
HEIGHT, WIDTH = 48, 64


def make(worlds):
    model = mujoco.MjModel.from_xml_string(SCENE)
    return Renderer(model, "above", (HEIGHT, WIDTH), worlds, open_device(None), ["light_diffuse"], (0, 0, 1))


def poses(count):
    places = torch.rand(count, 2, generator=torch.Generator().manual_seed(0)) + 0.4
    qpos = torch.cat([places, torch.tensor([0.0, 1, 0, 0, 0]).expand(count, -1)], dim=1)
    return qpos, -qpos[:, None, :3]


def test_bodies_and_props_appear_where_a_pinhole_camera_puts_them():
    qpos, prop_pos = poses(3)
    images = make(3).render(qpos, prop_pos).cpu().numpy()
    focal = HEIGHT / 2 / np.tan(np.radians(30))
    for image, (x, y) in zip(images, qpos[:, :2].numpy(), strict=True):
        assert image[0, 0].tolist() == [0, 0, 255]
        for channel, sign in ((0, 1), (1, -1)):
            centre = np.argwhere(image[..., channel] > 0).mean(axis=0) + 0.5
            expected = np.array([HEIGHT, WIDTH]) / 2 + sign * focal / 4 * np.array([-y, x])
            np.testing.assert_allclose(centre, expected, atol=0.6)


def test_an_image_depends_on_its_own_row_alone():
    qpos, prop_pos = poses(5)
    renderer = make(5)
    together = renderer.render(qpos, prop_pos)
    assert torch.equal(make(1).render(qpos[3:4], prop_pos[3:4]), together[3:4])
    assert torch.equal(renderer.render(qpos[3:], prop_pos[3:]), together[3:])
    renderer.fields["light_diffuse"][1] *= 0.5
    changed = (renderer.render(qpos, prop_pos) != together).flatten(1).any(dim=1)
    assert changed.tolist() == [False, True, False, False, False]
