"""The tracking env: robots that follow clips, observed and driven as a policy's contract says."""
