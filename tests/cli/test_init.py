import re
from pathlib import Path

import pytest

from lofistream import InputError
from lofistream.pipeline.drafts import read_pipeline
from lofistream.pipeline.starting import init

ROOT = Path(__file__).parents[2]


def test_init_writes_every_example_and_replaces_nothing(tmp_path):
    (tmp_path / "pipeline.toml").write_text("mine")
    written = init(tmp_path)
    assert [path.name for path, new in written.items() if not new] == ["pipeline.toml"]
    assert (tmp_path / "pipeline.toml").read_text() == "mine"
    for folder in ("pipelines", "datasets", "deploy"):
        for example in filter(Path.is_file, (ROOT / folder).rglob("*")):
            assert (tmp_path / example.relative_to(ROOT)).read_bytes() == example.read_bytes()


def test_the_starting_point_is_valid_with_and_without_its_suggestions(tmp_path):
    init(tmp_path)
    path = tmp_path / "pipeline.toml"
    assert read_pipeline(path).settings({}).data.test_rows
    own = re.sub(r"^(train|test_rows) = .*\n", "", path.read_text(), flags=re.M)
    path.write_text(re.sub(r"^# (?=[\w.]+ = |\[)", "", own, flags=re.M))
    draft = read_pipeline(path)
    assert draft.settings({}).data.drop
    assert draft.values["sweep"]["grid"]


def test_init_refuses_a_file_as_its_folder(tmp_path):
    (tmp_path / "a").touch()
    with pytest.raises(InputError, match="cannot be a folder"):
        init(tmp_path / "a")
