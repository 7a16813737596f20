import mujoco
import pytest

from tests.support.robots import G1_FILE


@pytest.fixture(scope="module")
def assets(isaaclab, tmp_path_factory):
    """The USD files of the robot and the floor for a user's Isaac Lab scene."""
    from mujoco_usd_converter import Converter
    from pxr import Usd, UsdGeom, UsdPhysics

    folder, spec = tmp_path_factory.mktemp("usd"), mujoco.MjSpec.from_file(str(G1_FILE))
    for element in [*spec.actuators, spec.geom("floor")]:
        spec.delete(element)
    spec.body("pelvis").pos = [0, 0, 0]
    (folder / "g1.xml").write_text(spec.to_xml())
    stage = Usd.Stage.CreateNew(str(folder / "floor.usda"))
    stage.SetDefaultPrim(UsdGeom.Xform.Define(stage, "/floor").GetPrim())
    UsdPhysics.CollisionAPI.Apply(UsdGeom.Plane.Define(stage, "/floor/plane").GetPrim())
    stage.Save()
    robot = Converter(layer_structure=False, scene=False).convert(str(folder / "g1.xml"), str(folder))
    return robot.path, str(folder / "floor.usda")
