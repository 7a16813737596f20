"""What an evaluation found: in memory, on disk and on the screen."""
