"""Isaac Lab in a scene built from our model. A process can run only one simulation, which its simulators share."""

import copy
import gc
import hashlib
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar
from weakref import WeakSet

import mujoco
import numpy as np
from isaaclab.actuators import ImplicitActuatorCfg
from isaaclab.assets import ArticulationCfg, AssetBaseCfg
from isaaclab.scene import InteractiveScene, InteractiveSceneCfg
from isaaclab.sim import SimulationCfg, SimulationContext, UsdFileCfg
from isaaclab.utils.timer import Timer
from isaaclab_newton.physics import MJWarpSolverCfg, NewtonCfg
from isaaclab_physx.physics import PhysxCfg

from motion_lib.errors import InputError
from protomotions_eval.sim import Room
from protomotions_eval.sim.isaaclab import usd
from protomotions_eval.sim.isaaclab.simulator import IsaacLabSimulator, Properties, Robots
from protomotions_eval.sim.warp import SPARE_WORLDS

# In metres. Newton's worlds are separate, so all are at the origin, where float32 is finest. PhysX has one world.
_ENV_SPACING = {"newton": 0.0, "physx": 2.5}


class StandaloneSimulator(IsaacLabSimulator):
    """Uses the process's scene if that fits, and replaces it otherwise."""

    def __init__(self, *, physics: str, **arguments: Any) -> None:
        self.engine = physics
        super().__init__(**arguments)
        usd.check_model(self.model)
        self.needs = (_digest_without_gains(self.model), self.device, self.room, physics)
        self._scene = _Scene.open_for(self)
        self.name += self._scene.robots.backend.suffix

    def flush_contact_cache(self) -> None:
        super().flush_contact_cache()
        if self._scene.is_open and self._scene.robots.backend.caches_contacts:
            self._scene.robots.drop_contacts()

    @contextmanager
    def _use_scene(self) -> Iterator[tuple[Robots, Properties]]:
        if not self._scene.is_open:
            self._scene = _Scene.open_for(self)
        yield self._scene.robots, self._scene.nominal

    def _body_name(self, body: int) -> str:
        return usd.link_name(body)


class _Scene:
    """A simulation with a floor and a robot in each env."""

    _latest: ClassVar["_Scene | None"] = None

    def __init__(self, first_user: StandaloneSimulator) -> None:
        self._needs, self._users = first_user.needs, WeakSet[StandaloneSimulator]()
        self._files = TemporaryDirectory(prefix="protomotions-eval-")  # USD reads them for as long as the scene lives.
        model, num_envs, engine = first_user.model, first_user.num_envs, first_user.engine
        scene_config = _scene_config(model, num_envs, _ENV_SPACING[engine], Path(self._files.name))
        sim_config = SimulationCfg(
            dt=model.opt.timestep,
            gravity=tuple(model.opt.gravity.tolist()),
            device=str(first_user.device),
            physics=PhysxCfg() if engine == "physx" else _newton(model, num_envs, first_user.room),
        )
        try:
            with _quietly():
                SimulationContext(sim_config)
                scene = InteractiveScene(scene_config)
                scene.sim.reset()
            self.robots = Robots(scene, scene["robot"], [usd.joint_name(joint) for joint in range(1, model.njnt)])
            self.robots.backend.stop_printing()
            self.nominal = self.robots.copy_of_properties()
        except BaseException:
            SimulationContext.clear_instance()  # Otherwise the next scene would mistake this simulation for the user's.
            raise

    @classmethod
    def open_for(cls, user: StandaloneSimulator) -> "_Scene":
        scene = cls._latest
        if SimulationContext.instance() is not None and not (scene and scene.is_open):
            raise InputError(
                "this process already runs an Isaac Lab simulation, and can have only one; "
                "pass its scene as isaac_scene, or choose another simulator"
            )
        if scene is None or not scene._fits(user):
            SimulationContext.clear_instance()
            scene = cls._latest = cls(user)
        scene._users.add(user)
        return scene

    @property
    def is_open(self) -> bool:
        return SimulationContext.instance() is self.robots.sim

    def _fits(self, user: StandaloneSimulator) -> bool:
        """Returns whether to reuse this scene. Extra envs cost time, so a live simulator must have the scene's size."""
        size = self.robots.num_envs
        if not self.is_open or self._needs != user.needs or size < user.num_envs:
            return False
        if size > user.num_envs:
            gc.collect()
        return any(it.num_envs == size for it in (user, *self._users))


@contextmanager
def _quietly() -> Iterator[None]:
    """Suppresses Isaac Lab's timer output, and its warning about colours, which are not used."""
    displaying, Timer.enable_display_output = Timer.enable_display_output, False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Newton shape color replacement", FutureWarning)
            yield
    finally:
        Timer.enable_display_output = displaying


def _digest_without_gains(model: mujoco.MjModel) -> bytes:
    model = copy.copy(model)
    model.actuator_gainprm[:] = model.actuator_biasprm[:] = 0
    return hashlib.sha256(pickle.dumps(model)).digest()


def _scene_config(model: mujoco.MjModel, num_envs: int, spacing: float, folder: Path) -> InteractiveSceneCfg:
    joint_limits = np.where(model.jnt_actfrclimited[1:], model.jnt_actfrcrange[1:, 1], np.inf)
    limits = np.minimum(model.actuator_forcerange[:, 1], joint_limits).tolist()
    # Nonzero gains make these position servos. Each simulator then writes its own gains.
    servos = ImplicitActuatorCfg(
        joint_names_expr=[".*"],
        stiffness=1.0,
        damping=1.0,
        joint_effort_limit={usd.joint_name(joint): limit for joint, limit in enumerate(limits, start=1)},
    )
    floor, robot = (UsdFileCfg(usd_path=write(model, folder)) for write in (usd.write_floor, usd.write_robot))
    config = InteractiveSceneCfg(num_envs=num_envs, env_spacing=spacing)
    config.floor = AssetBaseCfg(prim_path="/World/floor", spawn=floor, collision_group=-1)
    config.robot = ArticulationCfg(prim_path="{ENV_REGEX_NS}/robot", spawn=robot, actuators={"servos": servos})
    return config


def _newton(model: mujoco.MjModel, num_envs: int, room: Room) -> NewtonCfg:
    def name_of(kind: Any, value: int) -> str:
        return kind(value).name.partition("_")[2].lower()

    options = model.opt
    solver = MJWarpSolverCfg(
        njmax=room.constraints,
        nconmax=-(-room.contacts * (num_envs + SPARE_WORLDS) // num_envs),
        solver=name_of(mujoco.mjtSolver, options.solver),
        integrator=name_of(mujoco.mjtIntegrator, options.integrator),
        cone=name_of(mujoco.mjtCone, options.cone),
        enable_multiccd=True,  # This is MuJoCo's default.
        **{name: getattr(options, name) for name in ("iterations", "ls_iterations", "ccd_iterations", "impratio")},
    )
    return NewtonCfg(solver_cfg=solver)
