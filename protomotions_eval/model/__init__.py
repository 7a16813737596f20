"""Descriptions of what is simulated and observed: the robot, its clips, conditions, contract and state layout."""
