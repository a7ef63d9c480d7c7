"""Resolves a URL that may be a folder or a glob into the URLs of its files."""

from __future__ import annotations

from ..errors import where
from ..formats.detect import has_data_suffix
from ..formats.source import Hierarchy, Kind, parts
from ..layout.url import Url
from ..storage.remote import schemes


class Listing(Hierarchy):
    """What lies below a remote folder. Each folder is listed once, when it is first needed."""

    def __init__(self, url: Url, folder: str) -> None:
        self._url, self._folder = url, folder
        self._listed: dict[str, dict[str, bool]] = {}

    def _names(self, steps: list[str]) -> dict[str, bool]:
        if (folder := "/".join([self._folder, *steps])) not in self._listed:
            self._listed[folder] = schemes.list_folder(self._url, folder)
        return self._listed[folder]

    def place(self) -> str:
        return where(self._url)

    def kind(self, path: str) -> Kind | None:
        steps = parts(path)
        is_folder = self._names(steps[:-1]).get(steps[-1]) if steps else True
        return None if is_folder is None else Kind.GROUP if is_folder else Kind.ARRAY

    def children(self, path: str) -> list[str]:
        return list(self._names(parts(path)))

    def urls(self, paths: list[str]) -> list[str]:
        """Of those paths that are files."""
        files = (path for path in paths if self.kind(path) is Kind.ARRAY)
        return [Url(f"{self._folder}/{path}", self._url.options) for path in files]


def may_be_folder(url: Url) -> bool:
    """A name with the suffix of a data file is taken for one, which needs no right to list."""
    schemes.require_known(url)
    if url.is_http and (url.endswith("/") or "*" in url):
        raise ValueError(
            f"{where(url)} is a folder or a glob, and HTTP has no way to list files. Give a list "
            "with the URL of each file."
        )
    return not url.is_http and not has_data_suffix(url)
