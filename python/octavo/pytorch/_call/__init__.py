"""Level 3: one native call, under autograd, `torch.compile` and parallelism."""
