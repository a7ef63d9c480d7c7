import functools
import os
from typing import Annotated

import typer

from ...errors import amount
from ..output import counter, progress, say
from ..paths import tidy


def repack(
    source: Annotated[str, typer.Argument(metavar="SRC", help="An HDF5, npz or npy file.")],
    target: Annotated[
        str, typer.Argument(metavar="DST", help="The copy. End it in .h5 to turn npz into HDF5.")
    ],
    force: Annotated[bool, typer.Option("--force", help="Replace DST if it exists.")] = False,
) -> None:
    """Write a contiguous, uncompressed copy, which is the fastest layout to read."""
    from ...layout.file import absolute
    from . import file as repack

    tidy([source, target])
    with progress() as show:
        repack.repack(source, target, force, functools.partial(counter, show, target))
    say(f"Wrote {target} ({amount(os.path.getsize(absolute(target)))}).")
