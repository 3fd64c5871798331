"""What `accelerate` needs for any PyTorch module: to follow its weights, layers and calls."""
