"""The fused decoder layers of Hugging Face's model families."""
