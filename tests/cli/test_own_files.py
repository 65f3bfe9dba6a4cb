"""run and predict on the user's files, with no ingest."""

import copy
import csv
import json

import numpy as np
import pandas
import pytest
import xarray
from click.testing import CliRunner
from PIL import Image
from user_files import cifar_archive

import lofistream
from lofistream import InputError, LofiWarning
from lofistream.cli.main import main

LAYERS = [{"rank": 1, "width": 20}]


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def fit(out, layers=LAYERS, where=None, **data):
    return lofistream.run(lofistream.Pipeline(data=data, layers=layers), out, **(where or {}))


def animals(rows=300):
    """Sorted by class, which follows the mass and the colour."""
    rng = np.random.default_rng(0)
    frame = pandas.DataFrame(
        {
            "tag": [f"@{index}" for index in range(rows)],
            "age": rng.normal(5, 1, rows),
            "colour": rng.choice(["red", "green", "blue"], rows),
            "mass": rng.normal(900, 100, rows),
        }
    )
    heavy = frame.mass + 80 * (frame.colour == "red") > 930
    return frame.assign(kind=np.where(heavy, "=big()", "small")).sort_values("kind", kind="stable")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    animals().to_csv(folder / "t.csv", index=False)
    (folder / "p.toml").write_text(
        '[data]\ntrain = "t.csv"\ny = "kind"\ndrop = "tag"\ntest_fraction = 0.2\n'
        '[[layers]]\nrank = "= d - 4"\nwidth = 20\n'
    )
    finished = command("run", folder / "p.toml", "--out", folder / "out")
    return folder, lofistream.load(folder / "out"), finished.stdout


def test_a_table_sorted_by_class_is_split_fitted_and_named(trained):
    _, model, printed = trained
    result = model.result
    assert (result["train"]["rows"], result["test"]["rows"]) == (240, 60)
    assert result["test"]["error"] < 0.1
    assert result["features"] == ["age", "colour=blue", "colour=green", "colour=red", "mass"]
    assert next(iter(result["top_features"]["linear"][0])) == "mass"
    assert "linear 1: mass" in printed
    assert "Label: kind\nClasses: =big(), small" in printed


def test_a_result_is_a_dict_that_prints_as_a_summary(trained):
    folder, model, _ = trained
    assert json.loads(json.dumps(model.result)) == json.loads(
        (folder / "out/result.json").read_text()
    )
    result = copy.deepcopy(model.result)
    result["features"][0] = "<b>"
    for part in ("60 rows, error", "rank 1 + 1 linear", "colour=red", "One-hot encoded"):
        assert part in repr(result)
        assert part in result._repr_html_()
    assert "&lt;b&gt;" in result._repr_html_()


def test_a_file_gives_the_model_of_its_store(trained, tmp_path):
    folder, model, _ = trained
    lofistream.ingest(
        folder / "t.csv", tmp_path / "a.zarr", y="kind", drop="tag", test_fraction=0.2
    )
    stored = fit(tmp_path / "out", train=tmp_path / "a.zarr", test=tmp_path / "a-test.zarr")
    assert stored.result["test"] == pytest.approx(model.result["test"])
    np.testing.assert_array_equal(stored.predict(folder / "t.csv"), model.predict(folder / "t.csv"))


def test_columns_are_matched_by_name_with_the_training_encoding(trained, tmp_path):
    model, new = trained[1], animals().query("colour != 'blue'")
    x = np.column_stack(
        [new.age, 0 * new.age, new.colour == "green", new.colour == "red", new.mass]
    )
    expected = model.transform(x)
    turned = new[["mass", "tag", "colour", "age"]].rename(columns=str.upper)
    turned.to_csv(tmp_path / "n.csv", sep=";", decimal=",")
    turned.to_parquet(tmp_path / "n.parquet")
    like = {"like": tmp_path / "a.zarr", "labelled": False}
    lofistream.ingest(trained[0] / "t.csv", like["like"], y="kind", drop="tag")
    lofistream.ingest(tmp_path / "n.csv", tmp_path / "n.zarr", **like)
    for data in (turned, *(tmp_path / f"n.{suffix}" for suffix in ("csv", "parquet", "zarr"))):
        np.testing.assert_allclose(model.transform(data), expected, atol=1e-12)
    lofistream.ingest(tmp_path / "n.csv", tmp_path / "own.zarr", drop="tag", labelled=False)
    for data in (
        tmp_path / "own.zarr",
        xarray.open_zarr(tmp_path / "own.zarr", consolidated=False),
    ):
        with pytest.raises(InputError, match=r"has 'MASS' where .* 'age'.*--like"):
            model.predict(data)


def test_rows_that_the_model_cannot_take_are_named(trained, tmp_path):
    model, path = trained[1], tmp_path / "n.csv"
    for content, message in {
        "age,mas,colour\n1,2,red\n": "lacks the column.*'mass'.*Did you mean 'mas'",
        "age,mass,colour\n1,2,red\n1,,red\n": "line 3, column 'mass'.*trained with --missing",
        "age,mass,colour\n1,2,red\n1,2,Green\n": "line 3, column 'colour'.*Did you mean 'green'",
    }.items():
        path.write_text(content)
        with pytest.raises(InputError, match=message):
            model.predict(path)
    found = model.transform({"source": path, "unseen": "ignore"})
    np.testing.assert_allclose(found, model.transform([[1, 0, 0, 1, 2], [1, 0, 0, 0, 2.0]]))


@pytest.mark.usefixtures("device")
def test_predictions_and_features_go_to_csv_or_a_store(trained, tmp_path):
    folder, model, _ = trained
    start, out = ("predict", folder / "out", folder / "t.csv", "--out"), tmp_path / "p.csv"
    for _ in range(2):  # our own output may be replaced
        assert command(*start, out, "--id", "tag").exit_code == 0
    header, *rows = csv.reader(out.read_text().splitlines())
    inert = [value.replace("=", "'=") for value in model.predict(folder / "t.csv").tolist()]
    assert (header, [row[1] for row in rows]) == (["tag", "prediction"], inert)
    assert [row[0] for row in rows] == [f"'{tag}" for tag in animals().tag]
    assert [entry.name for entry in tmp_path.iterdir()] == ["p.csv"]
    for path, message in {
        "p.toml": "already holds something else",
        "t.csv": "is the data that is being read",
        "p.parquet": "End its name in .csv",
    }.items():
        assert message in command(*start, folder / path).stderr
    assert "Only a logistic" in command(*start, out, "--probabilities").stderr

    expected = model.transform(folder / "t.csv", 0, "filtered")
    for name in ("f.tsv", "f.zarr"):
        command(*start, tmp_path / name, "--layer=0", "--stage=filtered")
    np.testing.assert_allclose(pandas.read_csv(tmp_path / "f.tsv", sep="\t"), expected, rtol=1e-12)
    np.testing.assert_allclose(
        xarray.open_zarr(tmp_path / "f.zarr", consolidated=False).x, expected
    )


@pytest.mark.usefixtures("_many_lanes")
def test_a_model_imputes_with_its_own_means_and_markers_on_a_cluster(tmp_path, client):
    frame = animals().drop(columns="tag")
    frame.loc[range(10), "age"] = -999
    frame.to_csv(tmp_path / "t.csv.gz", index=False)
    (tmp_path / "n.csv").write_text("kind,age,colour,mass\nsmall,-999,,800\nsmall,90,red,800\n")
    data = {"train": tmp_path / "t.csv.gz", "test": tmp_path / "n.csv", "y": "kind"}
    options = {"missing": "impute", "missing_values": -999, "where": {"client": client}}
    model = fit(tmp_path / "out", **data, **options)
    assert "train: Imputed 10 missing value(s)." in model.result["notes"]
    expected = model.transform([[frame.age[frame.age > 0].mean(), 0, 0, 0, 800]])
    np.testing.assert_allclose(model.transform(tmp_path / "n.csv")[:1], expected, atol=1e-9)
    marked = pandas.DataFrame({"age": [-999], "colour": [None], "mass": [800]})
    np.testing.assert_allclose(model.transform(marked), expected, atol=1e-9)


def test_dropped_rows_and_a_class_held_out_whole_do_not_stop_a_split(tmp_path):
    rows = [f"{index},{'ab'[index % 2] if index > 9 else f'rare{index}'}\n" for index in range(40)]
    (tmp_path / "t.csv").write_text("".join(["n,y\n", ",a\n", *rows]))
    data = {"train": tmp_path / "t.csv", "test_fraction": 0.5}
    with pytest.warns(LofiWarning, match="Every row of the class.*'rare.*was held out"):
        fit(tmp_path / "out", [], missing="drop", stratify=False, **data)
    result = fit(tmp_path / "out", [], missing="drop", **data).result
    assert (len(result["classes"]), result["dropped_rows"]) == (12, {"train": 1, "test": 0})
    with pytest.raises(ValueError, match="test or test_fraction"):
        fit(tmp_path / "out", test=tmp_path / "t.csv", **data)


def test_a_recipe_brings_its_test_part_and_images_are_predicted_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "copy").mkdir()
    x, _ = cifar_archive(tmp_path / "copy/cifar-10-binary.tar.gz")["test"]
    (tmp_path / "r.toml").write_text('source = "elsewhere"\nhas_test = true\n')
    (tmp_path / "p.toml").write_text(
        '[data]\ntrain = "r.toml"\npositive = "a"\n[[layers]]\nwidth = 9\n'
    )
    model = lofistream.run("p.toml", "out", set={"data.train.source": "copy"})
    assert (model.result["train"]["rows"], model.result["test"]["rows"]) == (12, 6)
    (tmp_path / "new").mkdir()
    for index, pixels in enumerate(x):
        Image.fromarray(pixels).resize((64, 64) if index == 5 else (32, 32)).save(
            f"new/{index}.png"
        )
    assert "--resize" in command("predict", "out", "new", "--out=p.csv").stderr
    command("predict", "out", "new", "--out=p.csv", "--resize=32", "--layer=0")
    written = pandas.read_csv("p.csv", index_col="file")
    assert written.index.tolist() == [f"{index}.png" for index in range(6)]
    np.testing.assert_allclose(written[:5], model.transform(x[:5]), atol=1e-5)


def test_test_rows_have_no_part_in_the_imputed_means(tmp_path, monkeypatch):
    monkeypatch.setattr("lofistream.data.tables.delimited.SECTION_BYTES", 64)
    monkeypatch.setattr("lofistream.data.tables.delimited._COLUMN_BYTES", 1)
    rows = [f"{index**2},{'ab'[index % 2]}\n" for index in range(1, 30)]
    (tmp_path / "t.csv").write_text("".join(["n,y\n", "7,\n", *rows, ",a\n"]))
    options = {"missing": "impute", "test_fraction": 0.4}
    (column,) = lofistream.ingest(tmp_path / "t.csv", tmp_path / "a.zarr", **options).schema.columns
    trained_on = xarray.open_zarr(tmp_path / "a.zarr", consolidated=False, chunks=None).x.values
    assert column.mean == pytest.approx(trained_on[trained_on != column.mean].mean())
    pipeline = {"data": {"train": tmp_path / "t.csv", **options}, "readout": {"penalty": 1.0}}
    model = lofistream.run(lofistream.Pipeline(**pipeline), tmp_path / "out")
    assert model.intake.schema.columns == (column,)


def test_a_newcomers_mistakes_are_pointed_out(tmp_path):
    rows = [f"{i},{i},{i % 3},{50 + i}" for i in range(11)]
    (path := tmp_path / "t.csv").write_text("\n".join(["Unnamed: 0,PassengerId,Paid,y", *rows]))
    with pytest.warns(LofiWarning) as warned:
        model = fit(tmp_path / "out", [], train=path, test=path)
    assert model.result["features"] == ["PassengerId", "Paid"]
    assert "column(s) 'PassengerId' are used as features" in str(warned[0].message)
    assert "from 50 to 60, and were taken as 11 classes" in str(warned[1].message)
    assert "The test rows are the training rows" in str(warned[2].message)
    assert "is data, not a pipeline" in command("run", path, "--out", tmp_path / "o").stderr


def test_probabilities_are_written_under_their_classes_and_identifiers_as_they_are(tmp_path):
    names = ["007", "1234567890123456789", "9"]
    rows = [f"{names[i % 3]},{i % 7},{'cab'[i % 3]}" for i in range(12)]
    (path := tmp_path / "t.csv").write_text("\n".join(["code,n,y", *rows]))
    readout = {"kind": "logistic", "penalty": 0.1}
    model = lofistream.run(
        lofistream.Pipeline(data={"train": path}, readout=readout), tmp_path / "o"
    )
    for name in ("p.csv", "p.zarr"):
        command(
            "predict",
            tmp_path / "o",
            path,
            "--out",
            tmp_path / name,
            "--probabilities",
            "--id=code",
        )
    written = pandas.read_csv(tmp_path / "p.csv", dtype={"code": str})
    assert list(written) == ["code", "prediction", *(f"probability_{name}" for name in "abc")]
    assert written.code.tolist() == 4 * names
    np.testing.assert_allclose(written.iloc[:, 2:], expected := model.predict_proba(path))
    store = xarray.open_zarr(tmp_path / "p.zarr", consolidated=False, chunks=None)
    np.testing.assert_allclose(store.probability, expected)
    assert store.attrs["lofistream"]["classes"] == list("abc")
