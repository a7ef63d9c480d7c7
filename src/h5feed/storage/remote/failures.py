"""Turns what a server did into an error that names the file, the cause and the remedy."""

from __future__ import annotations

import errno
import http.client

from ...errors import FormatError, UrlNotFound, UrlRefused, UrlUnreachable
from ...layout.url import Url
from .schemes import how_to_log_in

# These are the values of `RemoteFailure` in cpp/store/remote.h.
_NO_CONNECTION, _UNTRUSTED, NO_RANGES, _BAD_REDIRECT, _BAD_REPLY = range(-1, -6, -1)


def explain(url: Url, place: str, code: int, detail: str = "") -> OSError:
    """`code` is an HTTP status, or one of the numbers above."""
    start = f"{place} cannot be read:"
    try_later = "Try again later, or raise H5FEED_RETRY_SECONDS to wait longer"
    if code == _NO_CONNECTION:
        message = f"{start} {detail}. Check the URL and the network. {try_later}."
        return UrlUnreachable(errno.EIO, message)
    if code == _UNTRUSTED:
        return UrlUnreachable(
            errno.EPROTO,
            f"{start} its server's certificate could not be verified ({detail}). If your "
            "organisation has an authority of its own, set SSL_CERT_FILE to the file with its "
            "certificate.",
        )
    if code == NO_RANGES:
        return FormatError(
            f"{start} its server ignores requests for ranges of bytes. Give the dataset a folder "
            "in `stage=`, and it downloads its files first. That leaves out any that those "
            "refer to, so download such a set yourself."
        )
    if code == _BAD_REDIRECT:
        message = f"{start} its server redirects {detail}. Give the address that it ends at."
        return UrlUnreachable(errno.EPROTO, message)
    if code == _BAD_REPLY:
        return FormatError(f"{start} the server's reply {detail}. Download the file instead.")
    answer = f"{code} {http.client.responses.get(code, '')}".strip()
    said = f"{start} the server answered {answer}{detail}."
    if code in (404, 410):
        return UrlNotFound(errno.ENOENT, f"{said} Check the URL.")
    if code in (401, 403):
        return UrlRefused(errno.EACCES, f"{said} {how_to_log_in(url)}.")
    if detail:  # it has been tried again and again
        return UrlUnreachable(errno.EIO, f"{said} {try_later}.")
    return UrlUnreachable(
        errno.EIO, f"{said} Check the URL and `storage_options`, such as the region."
    )
