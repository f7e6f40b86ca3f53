"""Fast, exactly specified matrix products for PyTorch, written in Triton."""
