"""Tests of `motion_lib`."""
