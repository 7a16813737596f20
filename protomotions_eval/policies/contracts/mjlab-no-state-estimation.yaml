extends: mjlab
observations: [command, motion_anchor_ori_b, base_ang_vel, joint_pos, joint_vel, actions]
