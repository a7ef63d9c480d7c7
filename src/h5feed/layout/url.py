"""The name of a remote file, with the secrets that it takes to reach the file kept out of sight."""

from __future__ import annotations

import hashlib
import os
import re
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any
from urllib.parse import quote

# `pathlib` leaves only one slash after the scheme.
_URL = re.compile(r"\s*(?:((?:\w+::)*[a-z][\w+.-]+)://|(https?|s3|gs|az|hf):/)(.*)", re.I | re.S)
# A user and a password, the host and the path, and a query. People leave a slash in a password.
_HTTP = re.compile(r"(?:([^/?#]*|[^:/?#\[]*:(?![0-9]*(?:[/?#]|$))[^@]*)@)?([^?#]*)(?:\?([^#]*))?")
# A signed address has one of the first. The second are then for one reader and one hour, and say
# nothing about which file is meant.
_SIGNATURE = re.compile(r"(^|&)(x-(amz|goog)-)?(signature|sig)=", re.I)
_SIGNING = re.compile(
    r"(x-(amz|goog)-[\w-]+|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|s[etpvr]|spr|sk(oid|tid|[tesv]))=",
    re.I,
)

Options = Mapping[str, Any] | None


def http_parts(url: str) -> tuple[str, str, str]:
    """The user and password, the URL without those and without its query, and the query."""
    scheme, _, rest = url.partition("://")
    user, place, query = _HTTP.split(rest, 1)[1:4]
    return user or "", f"{scheme}://{place}", query or ""


class Url(str):
    """As a string, it is the URL without a user, a password or a query, and so is safe to show and
    to store. It stands wherever the path of a local file does."""

    scheme: str
    whole: str  # as the user gave it
    options: Mapping[str, Any]  # the user's `storage_options`
    scan = b""  # the same for the files that were named together, and for no others
    _suffix: str

    def __new__(cls, whole: str, options: Mapping[str, Any], suffix: str = "") -> Url:
        scheme, _, rest = whole.partition("://")
        if scheme in ("http", "https"):
            rest = http_parts(whole)[1].partition("://")[2]
        else:  # a question mark belongs to a glob, and an @ to a revision or a container
            rest = re.sub(r"^[^/]*:[^/]*@|\?[\w-]+=.*", "", rest)
        url = super().__new__(cls, f"{scheme}://{rest}{suffix}")
        url.scheme, url.whole, url.options, url._suffix = scheme, whole, options, suffix
        return url

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (self.whole, self.options, self._suffix), vars(self)

    def __eq__(self, other: object) -> bool:
        return self.whole == other.whole if isinstance(other, Url) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    @property
    def is_http(self) -> bool:
        return self.scheme in ("http", "https")

    def beside(self, name: str) -> Url | None:
        """The file that this one refers to by a name. It is None unless that lies beside or below
        this file, because whoever wrote the file must not decide what else gets read."""
        steps = [step for step in name.split("/") if step not in ("", ".")]
        if name.startswith("/") or ".." in steps or not steps or re.search(r"://|\\", name):
            return None
        user, start, query = http_parts(self.whole) if self.is_http else ("", self.whole, "")
        relative = (
            quote("/".join(steps), errors="surrogateescape") if self.is_http else "/".join(steps)
        )
        folder = start.rpartition("/")[0] if start.count("/") > 2 else start
        return self.relative(
            f"{folder}/{relative}".replace("://", f"://{user}{'@' * bool(user)}", 1)
            + f"?{query}" * bool(query)
        )

    def relative(self, whole: str) -> Url:
        """The files that refer to each other share one object for each URL."""
        family: dict[str, Url] = vars(self).setdefault("_family", {self.whole: self})
        other = family.setdefault(whole, Url(whole, self.options))
        vars(other).update(_family=family, scan=self.scan)
        return other


def _as_url(name: str) -> Url | None:
    """None for the path of a local file."""
    if not (found := _URL.match(name)):
        return None
    return Url(f"{(found[1] or found[2]).lower()}://{found[3].strip()}", {})


def without_secrets(name: Any) -> Any:
    """A URL becomes a `Url`, so that it can be shown. Anything else stays as it is."""
    is_plain = isinstance(name, str | PurePath) and not isinstance(name, Url)
    url = _as_url(str(name)) if is_plain else None
    return url if url and not os.path.lexists(name) else name


def target_of(address: str) -> str:
    """The part of an HTTP address that says which file is meant."""
    _, place, query = http_parts(address)
    is_signed = _SIGNATURE.search(query)
    return "&".join(
        [place, *(x for x in query.split("&") if x and not (is_signed and _SIGNING.match(x)))]
    )


def told_apart(paths: Sequence[str]) -> list[str]:
    """URLs that differ only in their queries get a digest of those at the end of their names. A URL
    that is listed twice becomes one object."""
    urls = {each: each for each in paths if isinstance(each, Url)}
    counts = Counter(map(str, urls))
    for url in (each for each in urls if counts[str(each)] > 1):
        digest = hashlib.sha256(ascii(target_of(url.whole)).encode()).hexdigest()[:8]
        urls[url] = Url(url.whole, url.options, f"#{digest}")
    scan = uuid.uuid4().bytes
    for url in urls.values():
        url.scan = scan
    return [urls[each] if isinstance(each, Url) else each for each in paths]
