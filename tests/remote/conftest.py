import types

import numpy as np
import pytest

from oracle import numbers, write_h5


@pytest.fixture
def served(web, tmp_path):
    """A file whose rows lie too far apart, when shuffled, to share a request."""
    x, y = numbers((400, 3000), "i4"), np.arange(400)
    path = write_h5(tmp_path / "train.h5", {"x": x, "y": y})
    return types.SimpleNamespace(path=path, url=web.url(path), x=x, y=y)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("H5FEED_RETRY_SECONDS", "0.6")
