"""Transforms that a field compiles into its read. Each is also a plain callable."""

from .base import CenterCrop, Normalize, Pad, Permute, RandomCrop, RandomFlip

__all__ = ["CenterCrop", "Normalize", "Pad", "Permute", "RandomCrop", "RandomFlip"]
