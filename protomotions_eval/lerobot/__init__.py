"""LeRobot's policies and datasets. The package itself is an extra, and is imported on use."""
