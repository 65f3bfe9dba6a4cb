from pathlib import Path

import pytest
from samples import fit, quadratic_rows

import lofistream
from lofistream import InputError
from lofistream.pipeline.drafts import parse_assignment, read_pipeline

ROOT = Path(__file__).parents[2]
TEXT = """
[data]
train = "stores/train.zarr"
[[layers]]
rank = 2
[[layers]]
name = "top"
width = 10
"""


def load(tmp_path, *assignments, text=TEXT):
    (tmp_path / "p.toml").write_text(text, encoding="utf-8")
    return read_pipeline(tmp_path / "p.toml").settings(dict(map(parse_assignment, assignments)))


def test_overrides_by_index_by_name_and_as_a_shell_leaves_them(tmp_path):
    pipeline = load(
        tmp_path,
        "layers.0.rank=5",
        "layers.top.activation=Tanh",
        "top.bias = 1",
        "data.positive=[ship, truck]",
        "data.y=2024",
        "solver.route=Matrix-Free",
        "readout.penalty=[0.1, 1]",
    )
    assert [pipeline.layers[0].rank, pipeline.layers[1].activation, pipeline.layers[1].bias] == [
        5,
        "tanh",
        1,
    ]
    assert (pipeline.data.positive, pipeline.data.y) == (["ship", "truck"], "2024")
    assert (pipeline.solver.route, pipeline.readout.penalty) == ("matrix-free", [0.1, 1])
    assert len(load(tmp_path, "layers.1=").layers) == 1


def test_paths_start_from_the_file_and_typed_ones_from_the_shell(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    data = load(tmp_path, "data.test=test.zarr").data
    assert data.train == str(tmp_path / "stores/train.zarr")
    assert data.test == str(tmp_path / "elsewhere/test.zarr")


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    assert load(tmp_path, text="\ufeff" + TEXT.replace("\n", "\r\n")) == load(tmp_path)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("layers.0.rnak=3", "layers.0: there is no setting 'rnak'. Did you mean 'rank'"),
        ("layers.0.rnak=", "Did you mean 'rank'"),
        ("sead=1", "Did you mean 'seed'"),
        ("layers.1.activation=reul", "Did you mean 'relu'"),
        ("solver.route=dens", "Did you mean 'dense'"),
        ("layers.2.rank=1", "layers has 2 entries"),
        ("layers.0.rank=-1", "layers.0.rank: input should be greater than or equal to 0"),
        ("layers.0.rank=1.5", "layers.0.rank: .*integer"),
        ("layers.0.rank=true", "needs a number"),
        ("layers.0.rank=", "needs a rank"),
        ("layers.0.rank.x=1", "single value"),
        ("readout.penalty=-1", "at least 0"),
        ("solver.tolerance=nan", "solver.tolerance"),
        ("data.train=", "data.train: this setting is required"),
        ("data.train={generator='planted', dimension=2, rows=5, strenghts=[1]}", "'strengths'"),
        ("rank", "key=value"),
    ],
)
def test_a_bad_setting_is_refused_with_its_place_and_the_fix(assignment, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(tmp_path, assignment)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = = 1", "not valid TOML.*line 1"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * 10**6 + "\n", "at most 1 MB"),
        ("[data]\ntrain = 'a'\n[layers]\nrank = 2", r"\[\[layers\]\]"),
    ],
    ids=["syntax", "nesting", "size", "single brackets"],
)
def test_a_bad_file_is_refused(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text=text)


@pytest.mark.filterwarnings("ignore::lofistream.errors.LofiWarning")
def test_the_paper_preset_undoes_our_defaults_but_not_the_users_choices(tmp_path):
    layers = [{"rank": 2, "width": 20}, {"rank": 2, "center": True, "weights": "tanh"}]
    settings = fit(tmp_path, quadratic_rows(), layers=layers, preset="paper").result["settings"]
    assert [(a["center"], a["weights"]) for a in settings["layers"]] == [
        (False, "raw"),
        (True, "tanh"),
    ]
    assert settings["readout"]["penalty"][::49] == pytest.approx([1e-6, 1e6])


def test_seed_streams_are_independent(tmp_path):
    train = quadratic_rows(500)
    base, solver, lift = (
        fit(tmp_path, train, seeds=seeds).layers[0].lift.matrix
        for seeds in ({}, {"solver": 1}, {"lift": 1})
    )
    assert (base == solver).all()
    assert (base != lift).all()


@pytest.mark.parametrize("file", sorted((ROOT / "pipelines").glob("*.toml")), ids=lambda f: f.name)
def test_shipped_pipelines_are_valid(file):
    pipeline = read_pipeline(file).settings({})
    assert pipeline.layers or pipeline.estimator


def test_a_pipeline_made_in_python_gives_plain_errors_and_shows_only_what_was_given():
    with pytest.raises(lofistream.InputError, match=r"^layers.0: there is no setting 'rnak'"):
        lofistream.Pipeline(data={"train": "a.zarr"}, layers=[{"rnak": 3}])
    with pytest.raises(lofistream.InputError, match=r"^data.train: .*lofistream.ingest"):
        lofistream.Pipeline(data={"train": ([[1.0]], [1.0])})
    shown = repr(lofistream.Pipeline(data={"train": "a.zarr"}, layers=[{"rank": 3}]))
    assert shown == "Pipeline(data=DataSettings(train='a.zarr'), layers=[LayerSettings(rank=3)])"
