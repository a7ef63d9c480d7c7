"""Feed PyTorch from HDF5 and npz files: fast, and right in any worker."""

from typing import TYPE_CHECKING, Any

from .errors import FallbackWarning, FileChangedError, FormatError, H5FeedError
from .storage.fork import import_late as _import_late

if TYPE_CHECKING:
    from . import transforms as transforms
    from .arrays.array import Array
    from .arrays.group import Group, open
    from .dataset.datasets import ItemDataset, PatchDataset, RowDataset
    from .fields.options import Attr, Column, Concat, Field, Mask, Origin, Stack
    from .loader.loader import Loader
    from .loader.order.sampler import BlockShuffleSampler

__version__ = "0.3.0"

__all__ = [
    "Array",
    "Attr",
    "BlockShuffleSampler",
    "Column",
    "Concat",
    "FallbackWarning",
    "Field",
    "FileChangedError",
    "FormatError",
    "Group",
    "H5FeedError",
    "ItemDataset",
    "Loader",
    "Mask",
    "Origin",
    "PatchDataset",
    "RowDataset",
    "Stack",
    "open",
]

# Imported at first use, so that `h5feed.open` and `h5feed --help` do not wait for torch.
_MODULES = {
    ".arrays.array": ("Array",),
    ".arrays.group": ("Group", "open"),
    ".dataset.datasets": ("ItemDataset", "PatchDataset", "RowDataset"),
    ".fields.options": ("Attr", "Column", "Concat", "Field", "Mask", "Origin", "Stack"),
    ".loader.loader": ("Loader",),
    ".loader.order.sampler": ("BlockShuffleSampler",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "transforms":
            return _import_late(f"{__name__}.{name}")
        for module, names in _MODULES.items():
            if name in names:
                return globals().setdefault(name, getattr(_import_late(__name__ + module), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
