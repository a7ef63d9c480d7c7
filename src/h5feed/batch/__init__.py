"""Reads a batch through the core's program, and assembles its tensors."""
