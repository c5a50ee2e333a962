"""Level 4: the modules."""
