"""The keys that choose and read clips."""

from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import NonNegativeInt, PositiveFloat

from motion_lib import JointOrder, QuatOrder
from protomotions_eval.utils.config import Config, OneOrMore, OneOrMoreNames


class MotionsConfig(Config):
    former_defaults: ClassVar = {"trim_start": 0}

    motions: Annotated[tuple[Path, ...] | None, OneOrMore] = None
    """Files, folders, globs and lists. None: the clip that is embedded in the policy."""
    fps: PositiveFloat | None = None
    """The frame rate of files that store neither a rate nor times. It is never guessed."""
    quat_order: QuatOrder | None = None
    """The quaternion order of files that do not state it. None: it is inferred from the motion, or else an error."""
    joint_order: JointOrder | None = None
    """The joint order of files that do not state it. None: MuJoCo's, unless the joint limits contradict it."""
    trim_start: NonNegativeInt | None = None
    """Frames to drop from the start of each clip, at its file's rate. None: those of a glitch, if it has one."""
    trim_end: NonNegativeInt = 0
    """Frames to drop from the end of each clip, at its file's rate."""
    frame_per_step: bool = False
    """Whether to play one frame a control step with the velocities of the file's own rate, as mjlab's trainer does."""
    only: Annotated[tuple[str, ...] | None, OneOrMoreNames] = None
    """The clips to keep: names, shell patterns, and lists such as `failed_clips.txt`. None: all."""
    exclude: Annotated[tuple[str, ...] | None, OneOrMoreNames] = None
    """The clips to leave out, given as for `only`. Clips of the same content go with them."""
    skip_bad: bool = False
    """Whether to go on without the files that cannot be used. They are listed either way."""

    def clip_settings(self) -> dict[str, Any]:
        """Returns the keywords for `load_motions`."""
        return {key: getattr(self, key) for key in MotionsConfig.model_fields if key != "motions"}
