"""Level 5: the model that a user already has."""
