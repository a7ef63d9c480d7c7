"""Transforms that a field compiles into its read. Each is also a plain callable."""

from .axes import Permute, RandomFlip
from .crops import CenterCrop, Pad, RandomCrop
from .normalize import Normalize

__all__ = ["CenterCrop", "Normalize", "Pad", "Permute", "RandomCrop", "RandomFlip"]
