"""Policies in another process: a client and a server for HumanoidArena's protocol and for our batched one."""
