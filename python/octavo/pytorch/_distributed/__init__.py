"""Level 5: FSDP2 and sharded checkpoints."""
