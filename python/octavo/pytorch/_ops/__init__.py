"""Level 5: operations, and the chains of them that run as one native call."""
