"""A humanoid that can be simulated and scored."""

import copy
import hashlib
from collections.abc import Sequence
from functools import cache, cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from motion_lib.errors import InputError, error_context
from motion_lib.paths import user_path
from motion_lib.skeleton import Skeleton
from protomotions_eval.model.mjcf import RobotDescription, build_spec, sole_spheres

_PHYSICS_FIELDS = (
    *("body_parentid", "body_pos", "body_quat", "body_ipos", "body_mass", "body_inertia"),
    *("jnt_axis", "jnt_range", "jnt_stiffness", "dof_armature", "dof_damping", "dof_frictionloss"),
    *("geom_type", "geom_size", "geom_pos", "geom_quat", "geom_friction", "geom_condim", "geom_contype"),
    *("geom_conaffinity", "geom_solref", "geom_solimp", "actuator_gainprm", "actuator_biasprm", "actuator_forcerange"),
    *("body_iquat", "body_gravcomp", "jnt_limited", "jnt_actfrcrange", "jnt_solref", "jnt_solimp", "qpos_spring"),
    *("geom_bodyid", "geom_margin", "geom_priority", "mesh_vert", "site_pos", "site_quat", "exclude_signature"),
    *("pair_signature", "pair_dim", "pair_friction", "pair_solref", "pair_solimp", "pair_margin", "eq_data"),
    *("wrap_prm", "tendon_range", "tendon_stiffness", "tendon_damping", "tendon_frictionloss"),
    *("opt.timestep", "opt.gravity", "opt.integrator", "opt.solver", "opt.iterations", "opt.ls_iterations"),
    *("opt.cone", "opt.impratio", "opt.noslip_iterations", "opt.disableflags", "opt.density", "opt.viscosity"),
)


class Robot(Skeleton):
    """A robot, loaded from its YAML description or from an MJCF that has a description of the same name beside it.

    Attributes:
        body_names: The links, in the model's order, followed by the description's extra bodies.
        imu_offset: The IMU's position [3] in the root's frame.
        soles: [feet, spheres, 4], the centre in the foot's frame and the radius of spheres that outline each sole.
    """

    def __init__(self, description_file: str | Path) -> None:
        file = user_path(description_file)
        model_file = file.with_suffix(".xml")
        if is_model := file.suffix.lower() not in (".yaml", ".yml"):
            model_file, file = file, file.with_suffix(".yaml")
            if not model_file.is_file():
                raise InputError(f"{model_file}: no such file; check the path")
            if not file.is_file():
                raise InputError(f"{model_file}: it has no description; put anchor, tracked_bodies and feet in {file}")
        self.description = described = RobotDescription.load(file)
        if described.model is not None and not is_model:
            model_file = file.parent / described.model
        self.model_file = model_file.absolute()
        with error_context(model_file):
            super().__init__(self.spec().compile())
        self.body_names = self.link_names + described.extra_bodies
        with error_context(file):
            self._check_names()
            self.soles = sole_spheres(self.model, described.feet)
        self.imu_offset = np.zeros(3) if described.imu_site is None else self.model.site(described.imu_site).pos

    def spec(self) -> mujoco.MjSpec:
        """Returns a new spec that compiles to `model`, floor included, to which a scene can be added."""
        return build_spec(self.model_file, self.description)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The description, and the SHA-256 of the compiled model's physical parameters."""
        arrays = (np.array(field, np.float32).round(6) + 0 for field in attrgetter(*_PHYSICS_FIELDS)(self.model))
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
        return self.description.model_dump(mode="json") | {"model_sha256": digest}

    @property
    def portable_identity(self) -> dict[str, Any]:
        """`identity` without the model's path, which may have changed by the time that a run resumes."""
        return self.identity | {"model": None}

    def body_index(self, name: str) -> int:
        if name not in self.body_names:
            raise InputError(f"the robot has no body {name!r}; choose from {', '.join(self.body_names)}")
        return self.body_names.index(name)

    def body_indices(self, names: Sequence[str]) -> list[int]:
        return [self.body_index(name) for name in names]

    def body_positions(self, qpos: np.ndarray) -> np.ndarray:
        """Returns the bodies' world positions [frames, bodies, 3] for poses [frames, 7 + joints]."""
        data, positions = mujoco.MjData(self.model), []
        sites = [self.model.site(name).id for name in self.description.extra_bodies]
        for pose in qpos:
            data.qpos[:] = pose
            mujoco.mj_kinematics(self.model, data)
            positions.append(np.vstack([data.xpos[1:], data.site_xpos[sites]]))
        return np.array(positions)

    def with_gains(self, stiffness: np.ndarray | None, damping: np.ndarray | None) -> mujoco.MjModel:
        """Returns a copy of the model with these servo gains, in the robot's joint order. None keeps the model's."""
        model = copy.copy(self.model)
        if stiffness is not None:
            model.actuator_gainprm[:, 0] = stiffness
            model.actuator_biasprm[:, 1] = -stiffness
        if damping is not None:
            model.actuator_biasprm[:, 2] = -damping
        return model

    def _check_names(self) -> None:
        described = self.description
        sites = {site.name: site.bodyid[0] for site in map(self.model.site, range(self.model.nsite))}
        self.body_indices([*described.tracked_bodies, *described.hands])
        if unknown := [name for name in (described.anchor, *described.feet) if name not in self.link_names]:
            raise InputError(f"the robot has no link {unknown[0]!r}; choose from {', '.join(self.link_names)}")
        if unknown := [name for name in described.extra_bodies if not sites.get(name)]:
            raise InputError(f"the robot has no site {unknown[0]!r}; remove it from extra_bodies")
        if described.imu_site is not None and sites.get(described.imu_site) != 1:
            raise InputError(f"{self.link_names[0]} has no site {described.imu_site!r}; correct imu_site or remove it")


@cache
def g1() -> Robot:
    """Returns the 29-dof Unitree G1 that ships in the package."""
    return Robot(Path(__file__).with_name("g1.yaml"))
