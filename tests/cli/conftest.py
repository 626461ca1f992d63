import sys

import pytest

from graphkiln.cli.main import main
from tests.cli.lookup import write_files


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Returns what a command printed, or its error line if it `fails`. It runs among the files of `lookup`."""
    monkeypatch.chdir(tmp_path)
    write_files()

    def call(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["graphkiln", *line.split()])
        with pytest.raises(SystemExit) as stopped:
            main()
        assert bool(stopped.value.code) == fails, stopped.value.code
        return stopped.value.code if fails else capsys.readouterr().out

    return call
