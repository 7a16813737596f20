"""How a control step runs: torch tensors hold all state, Warp kernels work on them, CUDA graphs replay it."""
