"""Level 1: the core's plans, and the collectives that they ask for, on PyTorch's tensors."""
