"""A manager-based task of Isaac Lab, laid out like BeyondMimic's. Its reference stands still."""

import torch
from isaaclab.actuators import ImplicitActuatorCfg
from isaaclab.assets import ArticulationCfg, AssetBaseCfg
from isaaclab.envs import ManagerBasedRLEnvCfg, mdp
from isaaclab.managers import CommandTerm, CommandTermCfg, ObservationGroupCfg, ObservationTermCfg, RewardTermCfg
from isaaclab.scene import InteractiveSceneCfg
from isaaclab.sim import GroundPlaneCfg, SimulationCfg, UsdFileCfg
from isaaclab.utils import configclass
from isaaclab_newton.physics import MJWarpSolverCfg, NewtonCfg


class Motion(CommandTerm):
    @property
    def command(self):
        return torch.zeros(self.num_envs, 58)

    def _update_metrics(self): ...
    def _resample_command(self, env_ids): ...
    def _update_command(self): ...


@configclass
class MotionCfg(CommandTermCfg):
    class_type: type = Motion
    resampling_time_range: tuple = (1e9, 1e9)
    anchor_body_name: str = "torso_link"
    motion_file: str = ""


@configclass
class CommandsCfg:
    motion = MotionCfg()


@configclass
class ActionsCfg:
    joint_pos = mdp.JointPositionActionCfg(asset_name="robot", joint_names=[".*"], scale=0.1)


@configclass
class PolicyCfg(ObservationGroupCfg):
    command = ObservationTermCfg(func=mdp.generated_commands, params={"command_name": "motion"})
    base_ang_vel = ObservationTermCfg(func=mdp.base_ang_vel)
    joint_pos = ObservationTermCfg(func=mdp.joint_pos_rel)
    joint_vel = ObservationTermCfg(func=mdp.joint_vel_rel, scale=0.05)
    actions = ObservationTermCfg(func=mdp.last_action)


def task(assets, clip, joint_ordering=None):
    scene = InteractiveSceneCfg(num_envs=2, env_spacing=3.0)
    scene.floor = AssetBaseCfg(prim_path="/World/floor", spawn=GroundPlaneCfg(usd_path=assets[1], color=None))
    scene.robot = ArticulationCfg(
        prim_path="{ENV_REGEX_NS}/robot",
        spawn=UsdFileCfg(usd_path=assets[0]),
        init_state=ArticulationCfg.InitialStateCfg(pos=(0, 0, 0.8), joint_pos={".*_knee_joint": 0.1}),
        joint_ordering=joint_ordering,
        actuators={"all": ImplicitActuatorCfg(joint_names_expr=[".*"], stiffness=150.0, damping=4.0)},
    )
    solver = MJWarpSolverCfg(integrator="implicitfast", njmax=256, nconmax=64)
    return ManagerBasedRLEnvCfg(
        seed=0,
        decimation=4,
        episode_length_s=10,
        sim=SimulationCfg(dt=0.005, device="cpu", physics=NewtonCfg(solver_cfg=solver)),
        scene=scene,
        commands=CommandsCfg(motion=MotionCfg(motion_file=str(clip))),
        observations={"policy": PolicyCfg()},
        actions=ActionsCfg(),
        rewards={"calm": RewardTermCfg(func=mdp.joint_vel_l2, weight=-1.0)},
        terminations={},
    )
