"""The `h5feed` command. Each command imports what it needs when it runs, so help is instant."""

import signal
import sys
import warnings

import typer

from .bench.command import bench as _bench
from .inspect.command import inspect as _inspect
from .output import MISTAKES, complain
from .repack.command import repack as _repack
from .verify import verify as _verify

app = typer.Typer(
    help="Look into, check, repack and time the files that h5feed reads.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (_inspect, _verify, _repack, _bench):
    app.command()(command)


def main() -> None:
    # SIGTERM becomes an exception, so that temporary files are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    warnings.showwarning = lambda message, *_, **__: complain(message, "Warning")
    try:
        app(prog_name="h5feed")
    except MISTAKES as error:
        complain(error)
        sys.exit(1)
