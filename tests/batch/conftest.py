import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from lofistream.cli.main import main

PIPELINE = """
data.train = { generator = "planted", dimension = 16, rows = 4000, strengths = [0.5, -0.4] }
data.test_rows = 500
layers = [{ rank = 2, linear = false, width = 40, bias = 1.0 }]
readout.penalty = 0.01
"""
SITE = {"scheduler": "slurm", "time": "10min", "cores": 1, "memory": "4GB"}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current folder, with the pipeline p.toml."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.toml").write_text(PIPELINE)
    return tmp_path


@pytest.fixture
def site(project):
    """Writes site.toml, with these settings changed."""

    def write(**changes):
        settings = {**SITE, "shared_folder": "shared", **changes}
        lines = [f"{k} = {json.dumps(v)}\n" for k, v in settings.items() if v is not None]
        Path("site.toml").write_text("".join(lines))
        return "site.toml"

    return write


@pytest.fixture
def cli(project):
    return lambda *words: CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def _slurm():
    if not os.environ.get("LOFISTREAM_TEST_SLURM"):
        pytest.skip("needs a Slurm of its own: as root, .ci/with-slurm make test")
