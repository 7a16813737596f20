"""An episode's light: one sun, which casts the shadows, and an even fill."""

import math
from typing import NamedTuple

from protomotions_eval.tasks.modes import Lighting
from protomotions_eval.tasks.scene import Stage, Vector

_SUN, _FILL = 0.42, 0.52
_TILT, _AZIMUTH = 15.0, 150.0  # Degrees from overhead, and from the robot's front towards its left.
_LEVELS = {"dim": (0.35, 0.6), "bright": (1.4, 1.8)}
_TINT = 0.35  # The most by which a channel is raised or lowered.
_SIDE_TILT, _SIDE_AZIMUTH = (45.0, 60.0), (60.0, 120.0)


class Light(NamedTuple):
    """The fields are named after MuJoCo's."""

    dir: Vector
    diffuse: Vector
    ambient: Vector


def _light(gains: Vector = (1.0, 1.0, 1.0), tilt: float = _TILT, azimuth: float = _AZIMUTH) -> Light:
    """At any tilt, the floor gets as much sun."""
    sun = _SUN * math.cos(math.radians(_TILT)) / math.cos(math.radians(tilt))
    tilt, azimuth = math.radians(tilt), math.radians(azimuth)
    rays = -math.sin(tilt) * math.cos(azimuth), -math.sin(tilt) * math.sin(azimuth), -math.cos(tilt)
    red, green, blue = gains
    return Light(rays, (sun * red, sun * green, sun * blue), (_FILL * red, _FILL * green, _FILL * blue))


NOMINAL_LIGHT = _light()


def draw_light(kind: Lighting, stage: Stage) -> Light:
    """Logs its draws on the stage."""

    def draw(name: str, low: float, high: float) -> float:
        stage.draws[name] = value = low + stage.quantile(name) * (high - low)
        return value

    if stage.mode.lighting != ("nominal",):
        stage.draws["lighting"] = kind
    if kind in _LEVELS:
        level = draw("light_level", *_LEVELS[kind])
        return _light((level, level, level))
    if kind == "tinted":
        hue = draw("light_hue", 0, 360)
        red, green, blue = (1 + _TINT * math.cos(math.radians(hue - primary)) for primary in (0, 120, 240))
        return _light((red, green, blue))
    if kind == "side":
        left_or_right = 1 if stage.quantile("light_side") < 0.5 else -1
        azimuth = draw("light_azimuth", *(left_or_right * bound for bound in _SIDE_AZIMUTH))
        return _light(tilt=draw("light_tilt", *_SIDE_TILT), azimuth=azimuth)
    return NOMINAL_LIGHT
