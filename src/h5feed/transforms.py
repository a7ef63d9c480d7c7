"""Transforms that `Field(transform=...)` compiles into the read. Each is a plain callable too."""

from .dataset.transforms import CenterCrop, Normalize, Pad, Permute, RandomCrop, RandomFlip

__all__ = ["CenterCrop", "Normalize", "Pad", "Permute", "RandomCrop", "RandomFlip"]
