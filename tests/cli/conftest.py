import json
from types import SimpleNamespace

import pytest

from eigengossip.cli import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        out, err = capsys.readouterr()
        rows = json.loads(out, parse_constant=pytest.fail) if "--json" in line and out else None
        return SimpleNamespace(status=stop.value.code, out=out, err=err, rows=rows)

    return run
