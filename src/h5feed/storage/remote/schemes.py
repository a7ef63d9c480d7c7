"""What each scheme needs: its package, its listing, and the HTTP address of one of its objects.

The credentials and the signing are left to fsspec's packages.
"""

from __future__ import annotations

import base64
import contextlib
import errno
import re
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_to_bytes

from ...errors import UrlNotFound, UrlRefused, UrlUnreachable, is_interrupt, scrubbed, where
from ...layout.url import Url, http_parts
from ..fork import import_late

SIGNED_SECONDS = 3600
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs", "hf": "huggingface_hub"}
_SECRET_OPTION = re.compile("secret|key|token|password|credential|connection_string|header", re.I)
_HOW_TO_LOG_IN = {
    "s3": 'Give `storage_options` a "key" and a "secret", or {"anon": True} for a public bucket. '
    'A bucket elsewhere than at AWS needs its "endpoint_url"',
    "gs": 'Give `storage_options` the "token" of a service account, or {"token": "anon"} for a '
    "public bucket",
    "az": 'Give `storage_options` an "account_name" and an "account_key". For a public container '
    "or a SAS token, use the file's https:// address",
    "hf": 'Run `hf auth login` or give `storage_options` a "token", and accept the repository\'s '
    "terms if it has any",
}


class Address(NamedTuple):
    url: str
    headers: list[str]
    is_signed: bool  # whether it expires, and can be signed anew


def how_to_log_in(url: Url) -> str:
    return _HOW_TO_LOG_IN.get(
        url.scheme,
        'Pass credentials as `storage_options={"headers": {"Authorization": ...}}`. If the URL is '
        "a signed one, it may have expired",
    )


def package(url: Url, name: str) -> ModuleType:
    try:
        return import_late(name)
    except ImportError:
        more = f" {name}" if name in _PACKAGES.values() else ""
        raise ImportError(
            f"{where(url)} is a URL, and reading it needs the package {name}. "
            f'Run `pip install "h5feed[remote]"{more}`.'
        ) from None


def _secrets(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from _secrets(each, is_secret or bool(_SECRET_OPTION.search(str(name))))
    elif is_secret and isinstance(value, str) and len(value) > 4:
        yield value


@contextlib.contextmanager
def _explaining(url: Url) -> Iterator[None]:
    """A package's own error may quote a secret, so it is not kept as the cause."""
    try:
        yield
        return
    except ImportError:
        raise
    except Exception as error:
        if is_interrupt(error):
            raise
        kind, said = type(error), " ".join(str(error).split())
    for secret in _secrets(url.options):
        said = said.replace(secret, "...")
    said = scrubbed(said).rstrip(".")
    if issubclass(kind, FileNotFoundError):
        message = f"{where(url)} was not found ({said}). Check the URL. {how_to_log_in(url)}."
        raise UrlNotFound(errno.ENOENT, message)
    message = f"{where(url)} cannot be reached: {kind.__name__}: {said}. {how_to_log_in(url)}."
    if issubclass(kind, PermissionError) or "Credentials" in kind.__name__:
        raise UrlRefused(errno.EACCES, message)
    raise UrlUnreachable(errno.EIO, message)


def require_known(url: Url) -> None:
    if url.scheme == "file":
        raise ValueError(f"{where(url)} is a local file. Give its path, without `file://`.")
    if not url.is_http and url.scheme not in _PACKAGES:
        raise ValueError(
            f"{where(url)} has a scheme that h5feed does not read. It reads http, https, "
            f"{', '.join(_PACKAGES)} and local paths. Use one of those, or download the file."
        )
    if not url.is_http and url.whole != str(url):
        raise ValueError(f"{where(url)} takes no password or query. {how_to_log_in(url)}.")


def _file_system(url: Url) -> Any:
    """fsspec keeps one for each set of options and each process."""
    package(url, _PACKAGES[url.scheme])
    options = {name: value for name, value in url.options.items() if name != "headers"}
    if url.scheme == "s3":
        # Left alone, botocore signs in an old way that new buckets refuse, and for one region.
        config = {"signature_version": "s3v4", **options.get("config_kwargs", {})}
        options = {"cache_regions": True, **options, "config_kwargs": config}
    return package(url, "fsspec").filesystem(url.scheme, **options)


def _header_lines(url: Url, headers: Any) -> list[str]:
    if isinstance(headers, Mapping):
        lines = [f"{name}: {str(value).strip()}" for name, value in headers.items()]
        if all(line.isprintable() for line in lines):
            return lines
    raise ValueError(
        f'{where(url)}: `storage_options["headers"]` must be a dict of names and values, each of '
        "one line."
    )


def address_of(url: Url) -> Address:
    if url.is_http:
        further = url.options.get("client_kwargs") or {}  # fsspec takes them there too
        lines = _header_lines(url, url.options.get("headers") or further.get("headers") or {})
        user, place, query = http_parts(url.whole)
        if user:  # as a header, it also follows a redirect within its server
            pair = unquote_to_bytes(user if ":" in user else f"{user}:")
            lines.append(f"Authorization: Basic {base64.b64encode(pair).decode()}")
        whole = f"{place}?{query}" if query else place
        return Address(quote(whole, "%/:?&=@[]!$'()*+,;", errors="surrogateescape"), lines, False)
    with _explaining(url):
        system = _file_system(url)
        if url.scheme == "hf":
            headers = import_late("huggingface_hub.utils").build_hf_headers(token=system.token)
            return Address(system.url(url.whole), _header_lines(url, headers), False)
        if url.scheme == "gs" and url.options.get("token") == "anon":
            return Address(system.url(url.whole), [], False)
        return Address(system.sign(url.whole, expiration=SIGNED_SECONDS), [], True)


def list_folder(url: Url, folder: str) -> dict[str, bool]:
    """The names in a folder, and whether each is a folder too. `url` is what the user named."""
    with _explaining(url):
        system = _file_system(url)
        system.invalidate_cache()
        # The Hub may spell the folder otherwise in its listing, such as without "@main".
        is_hub = url.scheme == "hf"
        own = system.resolve_path(folder).unresolve() if is_hub else system._strip_protocol(folder)
        found = system.ls(folder, detail=True)
    places = ((*each["name"].rstrip("/").rpartition("/"), each["type"]) for each in found)
    return {
        name: kind == "directory" for above, _, name, kind in places if above == own.rstrip("/")
    }
