"""Level 5: checkpointing, CUDA graphs, offloading and random streams."""
