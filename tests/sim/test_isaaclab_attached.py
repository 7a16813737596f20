"""The real Isaac Lab, in a scene that the test builds and steps as a user's trainer does."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
import warp as wp

import protomotions_eval as pe
from protomotions_eval.sim.engines import make_simulator
from tests.support.helpers import CONTRACT, STANDING, mlp_policy, press_ctrl_c, swaying
from tests.support.isaaclab_scenes import isaac_order
from tests.support.robots import G1_FILE, write_robot

pytestmark = pytest.mark.slow

ENVS = 4
CLIPS = [swaying(0, 10), swaying(1, 7), swaying(2, 16, rise=3.5)]
FEET = ".*_ankle_roll_link"


@contextmanager
def users_scene(assets, dt=0.005, actuator="ImplicitActuatorCfg", with_ball=False):
    """Builds a scene whose gains are not the contract's, with another joint and body order and spaced-out envs."""
    import isaaclab.sim as lab
    from isaaclab import actuators
    from isaaclab.assets import ArticulationCfg, AssetBaseCfg, RigidObjectCfg
    from isaaclab.scene import InteractiveScene, InteractiveSceneCfg
    from isaaclab.sensors import ContactSensorCfg
    from isaaclab_newton.physics import MJWarpSolverCfg, NewtonCfg

    model, names = pe.g1().model, pe.g1().joint_names
    limits = dict(zip(names, model.actuator_forcerange[:, 1].tolist(), strict=True))
    gains = {"joint_names_expr": [".*"], "stiffness": 150.0, "damping": 4.0}
    config = InteractiveSceneCfg(num_envs=ENVS, env_spacing=3.0)
    config.floor = AssetBaseCfg(prim_path="/World/floor", spawn=lab.GroundPlaneCfg(usd_path=assets[1], color=None))
    config.g1 = ArticulationCfg(
        prim_path="{ENV_REGEX_NS}/g1",
        spawn=lab.UsdFileCfg(usd_path=assets[0]),
        init_state=ArticulationCfg.InitialStateCfg(pos=(0, 0, 0.785)),
        joint_ordering=isaac_order(),
        body_ordering=list(reversed(pe.g1().link_names)),
        actuators={"all": getattr(actuators, actuator)(**gains, joint_effort_limit=limits)},
    )
    config.feet = ContactSensorCfg(prim_path="{ENV_REGEX_NS}/g1/" + FEET)
    if with_ball:
        ball = lab.SphereCfg(
            radius=0.1, rigid_props=lab.RigidBodyPropertiesCfg(), mass_props=lab.MassPropertiesCfg(mass=1)
        )
        config.ball = RigidObjectCfg(prim_path="{ENV_REGEX_NS}/ball", spawn=ball)
    solver = MJWarpSolverCfg(integrator="implicitfast", njmax=256, nconmax=64)
    lab.SimulationContext.clear_instance()
    try:
        sim = lab.SimulationContext(lab.SimulationCfg(dt=dt, device="cpu", physics=NewtonCfg(solver_cfg=solver)))
        scene = InteractiveScene(config)
        sim.reset()
        yield scene
    finally:
        lab.SimulationContext.clear_instance()


def evaluator_on(scene, **settings):
    config = pe.ScoreConfig(isaac_scene=scene, isaac_robot="g1", criteria="fall", repeats=1, **settings)
    env = pe.TrackingEnv(pe.MotionLib(CLIPS, 50.0), CONTRACT, config, modes=[config.mode])
    return pe.MimicEvaluator(pe.FrozenAgent(mlp_policy(), env), None, config)


def train(scene, epoch):
    """Steps with all three kinds of target, then leaves a reset, new physics and a push waiting for the next step."""
    from newton import ModelFlags

    robot, command = scene["g1"], scene["g1"].actuators.target_command
    wave = torch.sin(epoch + torch.arange(ENVS * 29.0)).reshape(ENVS, 29)
    for step in range(8):
        if step == 2:  # Until then the last epoch's targets hold.
            command.set_position_index(value=0.05 * wave)
            command.set_velocity_index(value=0.2 * wave)
            command.set_effort_index(value=wave)
        scene.write_data_to_sim()
        scene.sim.step(render=False)
        scene.update(scene.physics_dt)
    robot.write_joint_velocity_to_sim_index(velocity=wave[:1], env_ids=[epoch])
    robot.set_masses_index(masses=1.02 * robot.data.body_mass.torch)
    robot.write_joint_stiffness_to_sim_index(stiffness=150 + 10 * wave)
    manager = scene.sim.physics_manager
    wp.to_torch(robot.root_view.get_attribute("shape_material_mu", manager.get_model())).mul_(0.5)
    manager.add_model_change(ModelFlags.SHAPE_PROPERTIES)
    robot.instantaneous_wrench_composer.set_forces_and_torques_index(
        forces=torch.full((ENVS, robot.num_bodies, 3), 5.0)
    )


def seen_by_the_user(scene):
    robot = scene["g1"]
    fields = ["root_link_pose_w", "root_link_vel_w", "root_com_vel_w", "joint_pos", "joint_vel", "joint_acc"]
    fields += ["body_link_pose_w", "body_com_vel_w", "body_com_acc_w"]
    fields += ["joint_stiffness", "joint_damping", "body_mass", "body_inertia", "body_com_pos_b"]
    arrays = {name: getattr(robot.data, name) for name in fields}
    arrays |= {name: getattr(robot.actuators.target_command, name) for name in ("position", "velocity", "effort")}
    arrays |= {"torque": robot.actuators.applied_effort, "contact": scene["feet"].data.net_forces_w}
    assert all(it.torch.any() and it.torch.isfinite().all() for it in arrays.values())
    return {name: it.torch.numpy().tobytes() for name, it in arrays.items()}


def history(assets, between):
    """Returns the scene's state after each of three epochs. `between` is called after the first two."""
    with users_scene(assets) as scene:
        evaluator, seen = evaluator_on(scene, mode="execution", max_steps=3), []
        for epoch in range(3):
            train(scene, epoch)
            if epoch < 2:
                between(evaluator, scene)
            seen.append(seen_by_the_user(scene))
        return seen


@pytest.fixture(scope="module")
def unbroken(assets):
    return history(assets, lambda evaluator, scene: None)


def evaluate(evaluator, scene):
    assert evaluator.evaluate().num_evaluated == len(CLIPS)


def interrupt(owner, method, call):
    """Evaluates with Ctrl-C just after this call of a method of the user's."""

    def between(evaluator, scene):
        target, calls = owner(scene), []
        original = getattr(target, method)

        def interrupted(*arguments, **keywords):
            calls.append(original(*arguments, **keywords))
            if len(calls) == call:
                press_ctrl_c()

        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(target, method, interrupted)
            evaluator.evaluate()

    return between


@pytest.mark.parametrize(
    "between",
    [
        evaluate,
        interrupt(lambda scene: scene.sim, "step", 6),
        interrupt(lambda scene: scene["g1"], "write_root_com_velocity_to_sim_index", 2),
    ],
    ids=["finished", "interrupted in a step", "interrupted while handing back"],
)
def test_evaluation_hands_the_scene_back_unchanged(assets, unbroken, between):
    for found, expected in zip(history(assets, between), unbroken, strict=True):
        assert [name for name in expected if found[name] != expected[name]] == []


def test_that_equality_fails_when_the_warm_start_is_lost(assets, unbroken):
    def forget(evaluator, scene):
        scene.sim.physics_manager._solver.mjw_data.qacc_warmstart.zero_()

    assert history(assets, forget)[-1]["joint_pos"] != unbroken[-1]["joint_pos"]


@pytest.mark.parametrize("dt", [0.005, 0.0025])
def test_scores_in_the_users_scene_are_those_of_mujoco(assets, tmp_path, dt):
    (tmp_path / "g1.xml").write_text(G1_FILE.read_text().replace('timestep="0.005"', f'timestep="{dt}"'))
    (tmp_path / "g1.yaml").write_text(G1_FILE.with_suffix(".yaml").read_text())
    expected = pe.score(
        mlp_policy(), CLIPS, sim="mujoco", criteria="fall", repeats=1, robot=tmp_path / "g1.xml"
    ).episodes.columns()
    with users_scene(assets, dt) as scene:
        assert scene["g1"].joint_names == isaac_order() != list(pe.g1().joint_names)
        result = pe.score(mlp_policy(), CLIPS, isaac_scene=scene, isaac_robot="g1", criteria="fall", repeats=1)
    found = result.episodes.columns()
    assert found["success"].tolist() == [True, True, False]
    for name in ("steps", "joint_error", "global_pos_error"):
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-3)
    assert [result.provenance[key] for key in ("engine", "physics_timestep")] == ["isaaclab-attached", dt]


def test_each_step_has_the_scenes_physics_as_it_stands(assets):
    def height_after_standing():
        simulator.qpos[:], simulator.qvel[:] = torch.tensor(STANDING), 0
        simulator.targets[:] = simulator.qpos[:, 7:]
        for _ in range(5):
            simulator.step()
        return simulator.qpos[0, 2].item()

    with users_scene(assets) as scene:
        simulator = make_simulator(pe.g1().model, 4, pe.SimConfig(isaac_scene=scene, isaac_robot="g1"))
        assert simulator.num_envs == ENVS
        light = height_after_standing()
        scene["g1"].set_masses_index(masses=5 * scene["g1"].data.body_mass.torch)
        assert height_after_standing() < light - 0.005


def test_settings_that_do_not_fit_the_scene_are_refused(assets, tmp_path):
    with users_scene(assets) as scene:
        attached = {"isaac_scene": scene, "isaac_robot": "g1"}
        for settings, message in [
            ({"sim": "isaaclab"}, "pass its scene as isaac_scene"),
            ({"isaac_scene": scene}, "set isaac_robot to one of g1"),
            (attached | {"sim": "warp"}, "cannot run on warp"),
            (attached | {"num_envs": ENVS + 1}, "has only 4 envs"),
            (attached | {"device": "cuda"}, "is on cpu"),
        ]:
            with pytest.raises(pe.InputError, match=message):
                pe.score(mlp_policy(), CLIPS, **settings)
        with pytest.raises(pe.InputError, match="only one of the scene's robot and ours has left_wrist_pitch_joint"):
            make_simulator(pe.Robot(write_robot(tmp_path)).model, 4, pe.SimConfig(**attached))
        evaluator = evaluator_on(scene)
        scene.sim.pause()
        with pytest.raises(pe.InputError, match="is not running"):
            evaluator.evaluate()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dt": 0.003}, "must divide the policy's control step"),
        ({"actuator": "IdealPDActuatorCfg"}, "ImplicitActuatorCfg"),
        ({"with_ball": True}, "also holds ball"),
    ],
)
def test_a_scene_that_cannot_be_borrowed_is_refused(assets, changes, message):
    with users_scene(assets, **changes) as scene, pytest.raises(pe.InputError, match=message):
        evaluator_on(scene)
