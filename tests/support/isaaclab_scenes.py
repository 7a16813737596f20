"""The order of the G1's joints in a user's Isaac Lab scene."""

import protomotions_eval as pe


def isaac_order():
    """Returns the joint names breadth first, as PhysX numbers them."""
    model = pe.g1().model

    def depth(body):
        return body and 1 + depth(model.body_parentid[body])

    return sorted(pe.g1().joint_names, key=lambda name: depth(model.joint(name).bodyid[0]))
