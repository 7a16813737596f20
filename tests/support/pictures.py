"""Reads videos, and recognises what pixels show."""

import av
import numpy as np


def is_ghost(image):
    """Far bluer than the floor and its shadows."""
    return image[..., 2].astype(int) - image[..., 0] > 45


def is_black(image):
    return image.max(axis=-1) < 60


def decoded(path):
    with av.open(str(path)) as file:
        return np.array([frame.to_ndarray(format="rgb24") for frame in file.decode()], int)
