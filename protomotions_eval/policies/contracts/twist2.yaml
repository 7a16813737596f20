anchor: pelvis
observations:
  - name: history
    history: 11
    history_order: current_first
    history_start: zeros
    terms:
      - {name: ref_base_lin_vel_b, elements: [0, 1]}
      - ref_base_height
      - ref_base_roll_pitch
      - {name: ref_base_ang_vel_b, elements: [2]}
      - ref_joint_pos
      - {name: base_ang_vel, scale: 0.25}
      - base_roll_pitch
      - joint_pos
      # The ankles' speeds are hidden.
      - name: joint_vel
        scale: [0.05, 0.05, 0.05, 0.05, 0, 0,
                0.05, 0.05, 0.05, 0.05, 0, 0,
                0.05, 0.05, 0.05,
                0.05, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05,
                0.05, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05]
      - actions
  # The slot for a future target, which TWIST2's own runner fills with the current one.
  - {name: ref_base_lin_vel_b, elements: [0, 1]}
  - ref_base_height
  - ref_base_roll_pitch
  - {name: ref_base_ang_vel_b, elements: [2]}
  - ref_joint_pos
default_joint_pos:
  .*_hip_pitch_joint: -0.2
  .*_knee_joint: 0.4
  .*_ankle_pitch_joint: -0.2
  left_shoulder_roll_joint: 0.4
  right_shoulder_roll_joint: -0.4
  .*_elbow_joint: 1.2
action_scale: 0.5
action_clip: 10
stiffness: {.*hip.*: 100, .*(knee|waist).*: 150, .*(ankle|shoulder|elbow).*: 40, .*wrist.*: 4}
damping: {.*(hip|ankle).*: 2, .*(knee|waist).*: 4, .*(shoulder|elbow).*: 5, .*wrist.*: 0.2}
