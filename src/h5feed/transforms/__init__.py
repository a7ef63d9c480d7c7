"""Transforms that a field compiles into its read. Each is also a plain callable."""

from .axes import Permute, RandomFlip, RandomRot90
from .crops import CenterCrop, Pad, RandomCrop
from .normalize import Normalize
from .resampling import RandomAffine, RandomResizedCrop, Resize

__all__ = [
    "CenterCrop",
    "Normalize",
    "Pad",
    "Permute",
    "RandomAffine",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "RandomRot90",
    "Resize",
]
