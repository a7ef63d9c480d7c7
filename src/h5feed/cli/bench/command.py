import os
import tempfile
from typing import Annotated, Any

import typer

from ...errors import amount
from ..output import Json, print_json, print_table, progress, say
from ..paths import expand, tidy


def _show(report: dict[str, Any], name: str) -> None:
    files, found = len(report["files"]), report["files_found"]
    scope = f" in {files:,} of its {found:,} files" if found > 1 else ""
    say(
        f"{name}: timing {', '.join(report['keys'])}{scope}; {report['rows']:,} "
        f"{report['sample']}s of {amount(report['row_bytes'])}, in shuffled batches of "
        f"{report['batch_size']}"
    )
    print_table(
        ("reader", ">workers", ">samples/s", ">spread", ">MB/s", f">vs {report['baseline']}"),
        (
            (
                each["reader"],
                each["workers"],
                f"{each['samples_per_second']:,.0f}",
                f"{(each['fastest'] - each['slowest']) / each['samples_per_second']:.0%}",
                f"{each['samples_per_second'] * report['row_bytes'] / 1e6:,.1f}",
                f"{each['speedup']:.1f}x",
            )
            for each in report["results"]
        ),
    )
    share = report["share_from_disk"]
    say(
        "This measured the network and the server."
        if report["remote"]
        else f"This measured the disk, which gave {share:.0%} of the bytes."
        if share >= 0.01
        else "This measured the page cache: hardly anything came from a local disk."
    )
    say(f"Values were checked against {report['baseline']}.")
    for advice in report["advice"]:
        say(advice)


def bench(
    file: Annotated[
        str | None,
        typer.Argument(
            metavar="[PATH]", help="A file or directory. Without one, a demo file is made."
        ),
    ] = None,
    keys: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY]...", help="By default, the bulk of the data and its labels."),
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="By default, it suits the rows.")
    ] = None,
    json: Json = False,
) -> None:
    """Time shuffled loading with h5feed, beside h5py."""
    from ...layout.file import absolute

    file = None if file is None else tidy([file])[0]
    with progress() as show, tempfile.TemporaryDirectory(prefix="h5feed-") as folder:
        show("Starting", 0)
        from . import comparison as bench

        path = os.path.join(folder, "demo.h5") if file is None else absolute(file)
        if file is None:
            bench.write_demo(path)
        report = bench.bench(path, expand(path), keys or [], batch_size, show)
    if json:
        print_json(report)
    else:
        _show(report, file or "A demo file")
