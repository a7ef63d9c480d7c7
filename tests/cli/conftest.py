import sys
import types
import warnings

import pytest

from h5feed.cli import main


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["h5feed", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as stop, warnings.catch_warnings():
            main()
        out, err = capsys.readouterr()
        return types.SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run
