extends: mjlab
# holosoma sorts its terms by its own names: actions, base_ang_vel, dof_pos, dof_vel, motion_command, motion_ref_ori_b.
observations: [actions, base_ang_vel, joint_pos, joint_vel, command, motion_anchor_ori_b]
action_scale: 1
activation: null
