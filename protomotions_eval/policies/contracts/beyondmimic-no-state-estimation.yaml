extends: mjlab-no-state-estimation
joint_names: isaac
