import bz2
import csv
import gzip
import io
import lzma
import zipfile

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from user_files import read

import lofistream
from lofistream import InputError
from lofistream.engine.inputs import open_data, open_like

HEADER = ["Body mass", "count", "colour", "Species"]
ROWS = [
    [1250.5, 3, "red", "cat"],
    [-0.25, 1200, "dark blue", "dog"],
    [2.125, -7, "grün", "cat"],
    [1e-3, 0, "red", "emu"],
]


def twin(rows):
    """Numbers as they are, and a 0 or 1 for each of the third column's sorted values."""
    values = sorted({row[2] for row in rows})
    return [[*row[:2], *(row[2] == v for v in values)] for row in rows], [row[3] for row in rows]


def text(rows=ROWS, header=HEADER, number=str, **dialect):
    out = io.StringIO()
    cells = [[c if isinstance(c, str) else number(c) for c in row] for row in [header, *rows]]
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(filter(None, cells))
    return out.getvalue()


def comma(number):
    return str(number).replace(".", ",")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="t.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.fixture
def _small_sections(monkeypatch):
    monkeypatch.setattr("lofistream.data.tables.delimited.SECTION_BYTES", 32)
    monkeypatch.setattr("lofistream.data.tables.table.SECTION_VALUES", 1)


SAVED = {
    "clean": text(),
    "semicolons and decimal commas": text(number=comma, delimiter=";"),
    "quoted decimal commas": text(number=comma),
    "grouped thousands": text(number="{:,}".format),
    "German thousands": text(
        number=lambda n: f"{n:_}".replace(".", ",").replace("_", "."), delimiter=";"
    ),
    "tabs": text(delimiter="\t"),
    "everything quoted": text(quoting=csv.QUOTE_ALL),
    "a byte-order mark": "\ufeff" + text(),
    "CRLF": text(lineterminator="\r\n"),
    "CR": text(lineterminator="\r"),
    "no last line end": text().strip(),
    "empty rows": "\n" + text().replace("dog\n", 'dog\n\n,,,\n  \n"","","",""\n') + ",,,\n\n",
    "a title": "Animals, by weight\nExported today\n\n" + text(),
    "a padded title": "sep=;\nAnimals;;;\n;;;\n" + text(number=comma, delimiter=";"),
    "another header": text(header=[" BODY  MASS ", "Count", "Colour ", " species"]),
    "spaces after commas": text(quoting=csv.QUOTE_ALL).replace(",", ", "),
    "odd spaces and minus signs": text().replace("-", "−").replace("dark ", " dark\u00a0"),
    "trailing delimiters": text().replace("\n", ",\n"),
    "trailing delimiters in rows": text(ROWS[:0]) + text(header=[]).replace("\n", ",\n"),
    "pandas's index": pandas.DataFrame(ROWS, columns=HEADER).to_csv(),
    "R's row names": text([[str(i), *row] for i, row in enumerate(ROWS)]),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_rows(form, saved):
    source, x, y = read(saved(SAVED[form]), y="species")
    assert (x.tolist(), y.tolist()) == twin(ROWS)
    assert source.schema.features[0].lower() == "body mass"


@pytest.mark.usefixtures("_small_sections", "_many_lanes")
@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(
            st.floats(-1e9, 1e9).map(lambda value: round(value, 4) + 0.03125),
            st.integers(-999, 999),
            st.sampled_from(["a,b", 'say "x"', "two\nlines", "x;y", "é"]),
            st.sampled_from(["p", "q"]),
        ),
        min_size=25,
        max_size=60,
    ),
    st.sampled_from([(",", str), (";", comma), ("\t", str)]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_any_table_cut_into_sections_equals_its_twin(tmp_path_factory, rows, form, ending):
    path = tmp_path_factory.mktemp("t") / "t.csv"
    content = text(rows, number=form[1], delimiter=form[0], lineterminator=ending)
    path.write_bytes(content.encode())
    _, x, y = read(path, y="Species")
    expected = twin([[*row[:2], " ".join(row[2].split()), row[3]] for row in rows])
    np.testing.assert_allclose(x, expected[0], rtol=1e-15)
    assert y.tolist() == expected[1]


def zipped(content):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("t.csv", content)
    return out.getvalue()


def zstd(content):
    import pyarrow

    return pyarrow.compress(content, "zstd", asbytes=True)


PACKED = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zip": zipped, "zst": zstd}


@pytest.mark.usefixtures("_small_sections", "_many_lanes")
@pytest.mark.parametrize("suffix", PACKED)
def test_compressed_text_is_read_in_place_and_named_if_cut(suffix, saved):
    packed = PACKED[suffix](text(ROWS * 8).encode())
    _, x, y = read(saved(packed, f"t.csv.{suffix}"), y="Species")
    assert (x.tolist(), y.tolist()) == twin(ROWS * 8)
    with pytest.raises(InputError, match="damaged or cut short"):
        read(saved(packed[:-20], f"t.csv.{suffix}"), y="Species")


@pytest.mark.usefixtures("_small_sections")
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(encoding, saved):
    path = saved(text(ROWS * 8).encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        read(path, y="Species")
    assert read(path, y="Species", encoding=encoding)[1].tolist() == twin(ROWS * 8)[0]


LONG = "a,b,y\n" + "1.5,2,0\n\n" * 40


@pytest.mark.usefixtures("_small_sections")
@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (LONG + "1,,1\n", {}, "line 82, column 'b': the value is missing.*--missing drop"),
        (LONG + "1,n/a,1\n", {}, "line 82, column 'b': the value is missing"),
        (LONG + "1,-nan,1\n1,2 kg,1\n", {"missing": "drop"}, "line 83, column 'b': '2 kg'"),
        (LONG + "1,2,\n", {}, "line 82, column 'y': the value is missing"),
        (LONG + "1,-9,1\n", {"missing_values": "-9"}, "line 82, column 'b': the value is missing"),
        (LONG + "1,2 kg,1\n", {}, "line 82, column 'b': '2 kg' is not a number"),
        (LONG + '"1,5",2,1\n', {}, "line 82, column 'a'.*--decimal"),
        (LONG + "1,2,1,5\n", {}, "line 82 has 4 cell"),
        ("a,y,b\n" + "1,0,x\n" * 50 + "1,2\n", {"drop": "b"}, "line 52 has 2 cell"),
        ("a,y\n1,0,5\n" + "1,1\n" * 4, {}, "line 2 has 3 cell"),
        (LONG + "1\0002,2,1\n", {}, "line 82 holds a zero byte"),
        ("a;y\n1,234;0\n5,678;1\n", {}, "line 2: '1,234' may have decimals or thousands"),
        ("a;y\n1.234;0\n5;1\n", {}, "line 2: '1.234' may have decimals or thousands"),
        ("price,y\n$5,0\n$7,1\n", {}, r"column 'price': '\$5' is not a number"),
        ("day,y\n01/02/2024,0\n03/02/2024,1\n", {}, "'day' holds dates.*--drop day"),
        ("1.5,2.5,cat\n3.5,4.5,dog\n", {}, "no header.*--header-line"),
        ("a,a,y\n1,2,0\n", {}, "2 columns called 'a'"),
        ("a,b\n1,2\n", {}, "Which column.*'a', 'b'"),
        ("a,kind\n1,2\n", {"y": "kimd"}, "no column 'kimd'.*Did you mean 'kind'"),
        ("a,y\n1,2\n", {"drop": "z"}, "no column 'z', which --drop"),
        ("a,y\n1,2\n", {"resize": "8x8"}, "--resize.*does not apply"),
        ("a,b,y\n1,,0\n2,,1\n", {"missing": "impute"}, "'b' has no values"),
        ("a,y\n1,2\n", {"part": "test"}, "no test part"),
        ("a,y\n", {}, "no rows"),
        ("", {}, "no rows"),
        ("who,y\n" + "".join(f"p{i},1\n" for i in range(101)), {}, "'who' holds more than 100"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_cannot_be_read_is_named(content, options, message, saved):
    with pytest.raises(InputError, match=message):
        read(saved(content), **options)


@pytest.mark.parametrize(
    ("content", "options", "x", "y"),
    [
        ("a;y\n1,234;0\n", {"decimal": ","}, [[1.234]], [0]),
        ("a;y\n1,234;0\n", {"decimal": "."}, [[1234]], [0]),
        ("1.5,cat\n3.5,dog\n", {"header_line": 0, "y": 2}, [[1.5], [3.5]], ["cat", "dog"]),
        ("400,410,y\n1.5,2,a\n", {"header_line": 1}, [[1.5, 2]], ["a"]),
        ("0,1,2\n1.5,2,7\n", {"y": "2"}, [[1.5, 2]], [7]),
        ("a   b  y\n 1  -2  3.5\n", {}, [[1, -2]], [3.5]),
        ("Report,2024\nsize,kind\n1,a\n2,b\n", {"y": "kind"}, [[1], [2]], ["a", "b"]),
        ("a,y\nTRUE,true\nfalse,False\n", {}, [[1], [0]], [True, False]),
        ("a,y\n1,007\n2,010\n", {}, [[1], [2]], ["007", "010"]),
        ("zip,y\n10,1\n20,2\n", {"text": "zip,y"}, [[1, 0], [0, 1]], ["1", "2"]),
        ('a,Target\n5",1\n7",2\n', {}, [[1, 0], [0, 1]], [1, 2]),
        ("c,y\nNA,1\nEU,2\n", {"missing_values": []}, [[0, 1], [1, 0]], [1, 2]),
        ("n1,v,n2,u,a\nx,1.5,y,2,3\n", {"y": ["u", "v"], "drop": "n*"}, [[3]], [[2, 1.5]]),
    ],
    ids=lambda value: str(value)[:16],
)
def test_options_and_kinds_of_column(content, options, x, y, saved):
    _, found_x, found_y = read(saved(content), **options)
    assert (found_x.tolist(), repr(found_y.tolist())) == (x, repr(np.array(y).tolist()))


@pytest.mark.usefixtures("_small_sections")
def test_one_fraction_far_down_makes_the_labels_amounts(saved, monkeypatch):
    monkeypatch.setattr("lofistream.data.tables.dialect.SAMPLE_ROWS", 10)
    assert read(saved(LONG))[2].dtype == np.int64
    assert read(saved(LONG + "1,2,0.5\n"))[2][-1] == 0.5


@pytest.mark.usefixtures("_small_sections", "_many_lanes")
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("missing", ["drop", "impute"])
def test_missing_values_are_handled_as_pandas_would_and_counted(missing, suffix, tmp_path):
    rng = np.random.default_rng(0)
    rows = 600 if suffix == "parquet" else 120
    frame = pandas.DataFrame(
        {"a": rng.normal(3, 1, rows), "c": rng.choice(["u", "v"], rows), "y": np.arange(rows) % 3}
    ).mask(rng.random((rows, 3)) < 0.1)
    frame.loc[20:70, "y"] = np.nan  # whole sections without a usable row
    getattr(frame, f"to_{suffix}")(path := tmp_path / f"t.{suffix}", index=False)
    source, x, y = read(path, missing=missing)
    kept = frame.dropna(subset=None if missing == "drop" else ["y"])
    expected = pandas.get_dummies(kept.fillna({"a": kept.a.mean()}).drop(columns="y"))
    np.testing.assert_allclose(x, expected.to_numpy(float), rtol=1e-11)
    np.testing.assert_array_equal(y, kept.y)
    np.testing.assert_array_equal(source.only("y").reader()(0, len(kept))["y"], kept.y)
    assert f"Dropped {rows - len(kept)} row(s) with missing values." in source.notes
    gaps = int(kept.isna().sum().sum())
    assert (f"Imputed {gaps} missing value(s)." in source.notes) == (missing == "impute")


def test_values_typed_in_two_ways_are_pointed_out(saved):
    notes = " ".join(read(saved("id,c,y\n1,Red,0\n2,red.,1\n"))[0].notes)
    assert "both 'Red' and 'red.'" in notes


def test_the_fingerprint_follows_the_file_and_the_options(saved):
    path = saved(LONG)
    names = [read(path, **o)[0].fingerprint() for o in ({}, {}, {"drop": "a"}, {"drop": "b"})]
    names.append(read(saved(LONG.replace("1.5", "2.75")))[0].fingerprint())
    assert names[0] == names[1]
    assert len(set(names)) == 4


@pytest.mark.usefixtures("_small_sections", "_many_lanes")
def test_parquet_keeps_its_types_across_batches_groups_and_files(tmp_path):
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((1500, 3), np.float32)
    colours = pandas.Categorical(rng.choice(["r", "g"], 1500))
    frame = pandas.DataFrame({"v": list(vectors), "c": colours, "ok": vectors[:, 0] > 0})
    frame = frame.assign(y=np.arange(1500)).set_index(np.arange(1500)[::-1] ** 2)
    (folder := tmp_path / "parts").mkdir()
    (folder / "_SUCCESS").touch()
    frame[:900].to_parquet(folder / "part.9.parquet", row_group_size=700)
    frame[900:].iloc[:, ::-1].to_parquet(folder / "part.10.parquet")
    source, x, y = read(folder)
    expected = np.column_stack([vectors, colours == "g", colours == "r", frame.ok])
    np.testing.assert_array_equal(x, expected, strict=True)
    np.testing.assert_array_equal(y, frame.y, strict=True)
    assert source.schema.features == ["v[0]", "v[1]", "v[2]", "c=g", "c=r", "ok"]
    frame.drop(columns="c").to_parquet(folder / "part.11.parquet")
    with pytest.raises(InputError, match=r"part\.11.*differ in the columns 'c'"):
        read(folder)


def test_parquet_folders_give_their_keys_and_keep_parts_apart(tmp_path):
    frame = pandas.DataFrame({"a": [1.0, 2, 3], "label": ["x/1", "y", "y"]})
    frame.to_parquet(tmp_path / "train", partition_cols=["label"])
    frame[:1].to_parquet(tmp_path / "test", partition_cols=["label"])
    assert read(tmp_path)[2].tolist() == ["x/1", "y", "y"]
    assert read(tmp_path, part="test")[1].tolist() == [[1]]


def test_parquet_faults_are_named(tmp_path):
    frame = pandas.DataFrame({"a": [1, None], "t": pandas.to_datetime([0, 1]), "y": [0, 1]})
    frame.to_parquet(path := tmp_path / "t.parquet")
    with pytest.raises(InputError, match="'t' holds dates"):
        read(path)
    with pytest.raises(InputError, match="row 1, column 'a': the value is missing"):
        read(path, drop="t")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="damaged or cut short"):
        read(path)


def test_an_index_that_pandas_saved_is_no_feature(tmp_path):
    frame = pandas.DataFrame({"patient": [7, 3, 4], "a": [1.0, 2.0, 3.0], "y": 0.5})
    frame.set_index("patient").to_parquet(tmp_path / "t.parquet")
    source, x, _ = read(tmp_path / "t.parquet")
    assert (x.tolist(), source.notes) == (
        [[1], [2], [3]],
        ("Left out 'patient', which pandas saved as the index.",),
    )


def test_totals_and_stray_quotes_are_named_rather_than_read_as_data(saved):
    cases = {
        "line 6 looks like a row of totals": text([*ROWS, [1252.4, 1196, "Total", "all"]]),
        "quote on line 2 joins the rows down to line 5": text()
        .replace("red", '"red', 1)
        .replace("red,emu", 'red",emu'),
        "'5kg' is not a number": text([[f"{n}kg", *row[1:]] for n, row in enumerate(ROWS, 5)]),
    }
    for message, content in cases.items():
        with pytest.raises(InputError, match=message):
            read(saved(content), y="Species")
    kept = [[*row[:2], "total", row[3]] for row in ROWS[:2]] + [
        [0, 1, "two\nlines, no less", "cat"]
    ]
    assert read(saved(text([kept[2], *kept[:2]])), y="Species")[0].rows == 3


@pytest.mark.parametrize("label", ["cat", '"cat"'], ids=["plain", "quoted"])
def test_numbers_are_read_to_the_last_bit_in_any_order_of_columns(label, saved):
    values = np.random.default_rng(0).standard_normal((200, 3)) * [1, 1e-30, 1e30]
    rows = "".join(f"{a!r}, {b!r},{label},{c:+}\n" for a, b, c in values.tolist())
    path = saved("a,b,kind,c\n" + rows)
    assert (read(path, y="kind")[1] == values).all()
    _, x, y = read(path, y="a")
    assert (x == np.insert(values[:, 1:], 1, 1, axis=1)).all()
    assert (y == values[:, 0]).all()


def test_all_unusable_columns_are_named_at_once_and_a_counter_is_pointed_out(saved):
    rows = "".join(f"c{i},{i + 500},2024-01-{i % 28 + 1},{i % 2}\n" for i in range(101))
    path = saved("who,order,day,y\n" + rows)
    with pytest.raises(InputError, match=r"'who' holds more.*'day' holds dates.*--drop 'who,day'"):
        read(path)
    assert "'order' only counts the rows" in " ".join(read(path, drop="who,day")[0].notes)


@pytest.mark.usefixtures("_many_lanes")
def test_a_frame_is_encoded_as_its_file_would_be_and_its_dates_are_no_numbers(tmp_path):
    frame = pandas.DataFrame(ROWS * 100, columns=HEADER).astype({"colour": "category"})
    x, y = frame.drop(columns="Species"), frame.Species
    paired = open_data((x, y))
    lofistream.ingest(frame, tmp_path / "t.zarr", y="species")
    for source in (paired, open_data(tmp_path / "t.zarr")):
        rows = source.reader()(0, 400)
        assert (rows["x"].tolist(), rows["y"].tolist()) == twin(ROWS * 100)
    dated = x.assign(count=pandas.Timestamp("2024-01-01"))
    with pytest.raises(InputError, match=r"'count' holds dates.*lofistream\.ingest"):
        open_data((dated, y))
    with pytest.raises(InputError, match=r"'count' must hold numbers .it holds dates"):
        open_like(dated, paired.schema, (5,), "x", "error", None).reader()(0, 4)
    with pytest.raises(InputError, match="'count' holds lists"):
        open_data((x.assign(count=[[1]] * 400), y))
    with pytest.raises(InputError, match=r"lacks values in 'colour'.*impute"):
        open_data((x.assign(colour=x.colour[1:]), y))
    with pytest.raises(InputError, match="'count', or has infinite ones"):
        open_data((x.assign(count=[np.inf, *range(399)]), y))
    with pytest.raises(InputError, match="row 0, column 'count': the value is missing"):
        open_like(x.assign(count=np.nan), paired.schema, (5,), "x", "error", None).reader()(0, 4)


@pytest.mark.usefixtures("_small_sections")
def test_no_parquet_pages_are_held_after_opening_or_after_a_lane(tmp_path):
    import pyarrow

    frame = pandas.DataFrame({"a": np.arange(5000) % 7, "c": "u", "y": 0.5})
    frame.to_parquet(tmp_path / "t.parquet")
    before = pyarrow.total_allocated_bytes()
    lane = open_data(tmp_path / "t.parquet").part(0, 1000)
    assert len(lane.reader()(0, 1000)["x"]) == 1000
    assert pyarrow.total_allocated_bytes() <= before
