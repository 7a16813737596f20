"""Many checkpoints under the same conditions: on one worker or on Ray, and resumable."""
