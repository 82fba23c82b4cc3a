"""Diffusion Policy's replay buffer, which UMI uses too."""
