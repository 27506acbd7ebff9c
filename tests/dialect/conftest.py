import io
import sys
from typing import NamedTuple

import pytest

from hipsr_dsl.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def opt(capsys, monkeypatch):
    """Runs `hipsr opt` with the given flags, and `text` on its standard input."""

    def run(text, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        status = main(["opt", *map(str, flags)])
        return Outcome(status, *capsys.readouterr())

    return run
