extends: mjlab
joint_names: isaac
