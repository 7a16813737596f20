"""MuJoCo Warp, on a GPU or on Warp's CPU device."""

import copy
from typing import Any

import mujoco
import mujoco_warp as mjw
import warp as wp

from protomotions_eval.runtime.kernels import bind
from protomotions_eval.sim.simulator import CONSTRAINT_OVERFLOW, CONTACT_OVERFLOW, NON_FINITE, Room, Simulator

wp.set_module_options({"enable_backward": False})

_BLEW_UP = int(mjw.OverflowType.BADQACC)
_LOST_ROWS = int(mjw.OverflowType.NEFC | mjw.OverflowType.NJMAX_NNZ)
_LOST_CONTACTS = int(mjw.OverflowType.BROADPHASE | mjw.OverflowType.NARROWPHASE | mjw.OverflowType.CCD)

# A few worlds do not average out their needs, so the contact pool has room for this many more.
_SPARE_WORLDS = 8
# A solver launch ends with its slowest world. Two lanes, on a stream each, fill each other's idle time.
# Measured on an H100: more lanes are slower, and so are two lanes of 512.
_TWO_LANES_FROM = 4096


class WarpSimulator(Simulator):
    name = "warp"

    def _load_model(self) -> None:
        self._warp_device = wp.device_from_torch(self.device)
        model = copy.copy(self.model)
        # Faster for a humanoid, and the sparse kernels choose their summation order by the number of worlds.
        model.opt.jacobian = mujoco.mjtJacobian.mjJAC_DENSE
        with wp.ScopedDevice(self._warp_device):
            self._warp_model = mjw.put_model(model)
        self._host_model = model
        options = self._warp_model.opt
        # Sorted contacts and constraints are enough: no other sum in this model depends on thread timing.
        options.deterministic = mjw.DeterminismType.CONTACTS | mjw.DeterminismType.CONSTRAINT
        options.run_qacc_smooth = False  # The solver starts from the warm start and never reads it.
        options.warn_overflow = False  # Reported through `faults`.

    def _allocate(self, num_envs: int, room: Room) -> None:
        super()._allocate(num_envs, room)
        lanes = 2 if self.device.type == "cuda" and num_envs >= _TWO_LANES_FROM else 1
        bounds = [num_envs * lane // lanes for lane in range(lanes + 1)]
        self._lanes = [self._make_lane(slice(*bounds[lane : lane + 2])) for lane in range(lanes)]
        self._side_streams = [wp.Stream(self._warp_device) for _ in range(lanes - 1)]

    def _make_lane(self, worlds: slice) -> tuple[mjw.Data, Any]:
        """The engine's data for some of the worlds, working directly on our tensors, and its fault report."""
        count = worlds.stop - worlds.start
        pool = self.room.contacts * (count + _SPARE_WORLDS)
        with wp.ScopedDevice(self._warp_device):
            data = mjw.make_data(self._host_model, nworld=count, naconmax=pool, njmax=self.room.constraints)
        data.qpos = wp.from_torch(self.qpos[worlds])
        data.qvel = wp.from_torch(self.qvel[worlds])
        data.ctrl = wp.from_torch(self.targets[worlds])
        data.qacc_warmstart = wp.from_torch(self.warmstart[worlds])
        return data, bind(_report_faults, count, self.device, data.overflow, self.faults[worlds])

    def advance(self) -> None:
        with wp.ScopedDevice(self._warp_device):
            for stream, lane in zip(self._side_streams, self._lanes[1:], strict=True):
                with wp.ScopedStream(stream):
                    self._advance_lane(*lane)
            self._advance_lane(*self._lanes[0])
            for stream in self._side_streams:
                wp.wait_stream(stream)

    def _advance_lane(self, data: mjw.Data, report_faults: Any) -> None:
        for _ in range(self.substeps):
            mjw.step(self._warp_model, data)
        report_faults()


@wp.kernel
def _report_faults(overflow: wp.array[int], faults: wp.array[int]) -> None:
    """Moves the engine's sticky flags into ours. Its iteration-limit flags are set in healthy runs and dropped."""
    world = wp.tid()
    flags = overflow[world]
    overflow[world] = 0
    faults[world] = (
        faults[world]
        | wp.where((flags & _BLEW_UP) != 0, NON_FINITE, 0)
        | wp.where((flags & _LOST_ROWS) != 0, CONSTRAINT_OVERFLOW, 0)
        | wp.where((flags & _LOST_CONTACTS) != 0, CONTACT_OVERFLOW, 0)
    )
