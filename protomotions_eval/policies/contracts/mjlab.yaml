# mjlab's Mjlab-Tracking-Flat-Unitree-G1, with the robot's own gains.
observations:
  [command, motion_anchor_pos_b, motion_anchor_ori_b, base_lin_vel, base_ang_vel, joint_pos, joint_vel, actions]
default_joint_pos:
  .*_hip_pitch_joint: -0.312
  .*_knee_joint: 0.669
  .*_ankle_pitch_joint: -0.363
  .*_shoulder_pitch_joint: 0.2
  left_shoulder_roll_joint: 0.2
  right_shoulder_roll_joint: -0.2
  .*_elbow_joint: 0.6
# A quarter of each motor's torque limit over its stiffness.
action_scale:
  .*(hip_pitch|hip_yaw|waist_yaw)_joint: 0.5475465
  .*(hip_roll|knee)_joint: 0.3506615
  .*wrist_(pitch|yaw)_joint: 0.0745009
  .*: 0.4385773
activation: elu
