"""Pictures of robots: camera images for policies, and videos for people."""
