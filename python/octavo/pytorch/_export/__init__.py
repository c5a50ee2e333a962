"""Level 5: export to ONNX."""
