"""Renders robots: camera images for policies, and videos for people."""
