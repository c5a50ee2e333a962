"""Level 2: quantized tensors and weights, `autocast`, and the state of delayed scaling."""
