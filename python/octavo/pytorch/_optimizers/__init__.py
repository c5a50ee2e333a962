"""Level 5: the optimizers and Newton-Schulz."""
