"""Ingot inside other systems: torch.compile, diffusers and Ray Serve."""
