import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import xarray
from click.testing import CliRunner
from PIL import Image
from user_files import cifar_archive, write_idx

from lofistream.cli.main import main

DATASETS = Path(__file__).parents[2] / "datasets"
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 8, 3), np.uint8)


@pytest.fixture
def folder(tmp_path):
    for index, pixels in enumerate(PIXELS):
        subfolder = tmp_path / "images" / ("cat", "été $x")[index // 3]
        subfolder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(subfolder / f"{index}.{('png', 'PNG', 'bmp')[index % 3]}")
    return tmp_path / "images"


def ingest(folder, *options, store=None):
    store = store or folder.parent / "out.zarr"
    finished = CliRunner().invoke(
        main, ["ingest", str(folder), str(store), *map(str, options)], catch_exceptions=False
    )
    return finished, xarray.open_zarr(
        store, consolidated=False
    ) if finished.exit_code == 0 else None


@pytest.mark.usefixtures("_many_lanes")
def test_images_keep_their_pixels_and_classes_among_stray_files(folder):
    for stray in ("README.txt", "cat/Thumbs.db", "cat/._0.png", ".ipynb_checkpoints/a.png"):
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).write_text("not an image")
    finished, data = ingest(folder)
    np.testing.assert_array_equal(data.x, PIXELS)
    assert data.x.dims == ("sample", "height", "width", "channel")
    assert data.y.values.tolist() == ["cat"] * 3 + ["été $x"] * 3
    assert "Skipped 3 files" in finished.stdout
    assert "already holds something else" in ingest(folder)[0].stderr


def test_grey_palette_and_transparent_images_join_colour_ones(folder):
    Image.fromarray(PIXELS[0, ..., 0]).save(folder / "cat/0.png")
    Image.fromarray(PIXELS[1]).convert("RGBA").save(folder / "cat/1.PNG")
    Image.fromarray(PIXELS[2]).quantize().save(folder / "cat/2.bmp")
    x = ingest(folder)[1].x.values
    np.testing.assert_array_equal(x[0], PIXELS[0, ..., [0, 0, 0]].transpose(1, 2, 0))
    np.testing.assert_array_equal(x[1:], PIXELS[1:])


def test_only_grey_images_get_one_channel(folder):
    for file in list(folder.glob("*/*")):
        Image.open(file).convert("L").save(file)
    assert ingest(folder)[1].x.shape == (6, 5, 8, 1)


def test_a_sideways_photograph_is_turned_upright(folder):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS[0])).save(folder / "cat/0.png", exif=exif)
    np.testing.assert_array_equal(ingest(folder)[1].x, PIXELS)


def test_another_size_is_named_or_resized(folder):
    Image.new("RGB", (30, 20), (9, 8, 7)).save(folder / "cat/big.png")
    assert "big.png is 20x30" in ingest(folder)[0].stderr
    x = ingest(folder, "--resize", "5x8")[1].x.values
    assert (x[3] == [9, 8, 7]).all()
    np.testing.assert_array_equal(x[:3], PIXELS[:3])


@pytest.mark.parametrize("damage", ["cut", "text", "16 bits"])
def test_an_unusable_image_is_named_and_nothing_is_left(folder, damage):
    file = folder / "cat/1.PNG"
    if damage == "16 bits":
        Image.fromarray(PIXELS[0, ..., 0].astype(np.uint16) * 200).save(file)
    else:
        file.write_bytes(file.read_bytes()[:80] if damage == "cut" else b"hello")
    finished, _ = ingest(folder)
    assert finished.exit_code == 2
    assert "1.PNG" in finished.stderr
    assert [entry.name for entry in folder.parent.iterdir()] == ["images"]


def test_a_folder_one_level_too_high_or_low_is_refused(folder):
    assert "no subfolder with images" in ingest(folder / "cat")[0].stderr
    (folder.parent / "splits").mkdir()
    folder.rename(folder.parent / "splits/train")
    assert "hold more folders" in ingest(folder.parent / "splits")[0].stderr


def test_transparency_is_kept_on_request(folder):
    Image.new("RGBA", (8, 5), (9, 8, 7, 6)).save(folder / "cat/0.png")
    x = ingest(folder, "--channels", 4)[1].x.values
    assert (x[0] == [9, 8, 7, 6]).all()
    assert (x[1:, ..., 3] == 255).all()


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_jpegs_with_one_header_equal_pillows_own_reading(tmp_path, mode):
    (folder := tmp_path / "images/a").mkdir(parents=True)
    for index, pixels in enumerate(PIXELS):
        more = {"quality": 30} if index == 4 else {"optimize": index == 2}
        Image.fromarray(pixels).convert(mode).save(folder / f"{index}.jpg", **more)
    expected = [np.atleast_3d(Image.open(file)) for file in sorted(folder.iterdir())]
    np.testing.assert_array_equal(ingest(folder.parent)[1].x, expected)
    (folder / "3.jpg").write_bytes((folder / "3.jpg").read_bytes()[:-30])
    assert "3.jpg is not a readable" in ingest(folder.parent, store=tmp_path / "2.zarr")[0].stderr


def test_a_table_labels_images_by_name_and_strays_are_counted(folder):
    table = folder.parent / "labels.csv"
    table.write_text("Age;File name\n40,5;4.PNG\n10;1.PNG\n7;gone.png\n")
    finished, data = ingest(folder, "--labels", table)
    np.testing.assert_array_equal(data.x, PIXELS[[1, 4]])
    assert data.y.values.tolist() == [10, 40.5]
    assert "Skipped 4 image(s) without a row" in finished.stdout
    assert "1 row(s) of" in finished.stdout
    (folder / "own.txt").write_text("name age\n5.bmp 3\n2.bmp 4\n")
    assert ingest(folder, "--label=age", store=table.parent / "a")[1].y.values.tolist() == [4, 3]
    table.write_text("id,age\n1,10\n1,11\n")
    assert "'1' 2 times" in ingest(folder, "--labels", table, store=table.parent / "b")[0].stderr


def test_the_celeba_recipe_reads_the_publishers_lists(tmp_path):
    for part in ("Img/img_align_celeba", "Anno", "Eval"):
        (tmp_path / "copy" / part).mkdir(parents=True)
    names = [f"00000{index}.jpg" for index in range(1, 7)]
    for index, name in enumerate(names):
        Image.new("L", (178, 218), 40 * index).save(tmp_path / "copy/Img/img_align_celeba" / name)
    rows = [f"{name} -1 {(-1) ** i:2} {1 if i < 2 else -1:2}\r\n" for i, name in enumerate(names)]
    header = "6\r\n5_o_Clock_Shadow Male Smiling \r\n"
    (tmp_path / "copy/Anno/list_attr_celeba.txt").write_bytes((header + "".join(rows)).encode())
    parts = "".join(f"{name} {part}\n" for name, part in zip(names, "000122", strict=True))
    (tmp_path / "copy/Eval/list_eval_partition.txt").write_text(parts)
    recipe, copy = DATASETS / "celeba.toml", f"--set=source={tmp_path / 'copy'}"
    train = ingest(recipe, copy, store=tmp_path / "a")[1]
    assert (train.x.shape, train.y.values.tolist()) == ((3, 64, 64, 1), [1, 1, -1])
    test = ingest(recipe, copy, "--part=test", "--label=male", store=tmp_path / "b")[1]
    assert (test.x.values[:, 0, 0, 0].tolist(), test.y.values.tolist()) == ([160, 200], [1, -1])
    assert "nothing to download" in ingest(recipe, "--download", store=tmp_path / "c")[0].stderr


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """A folder, and its address on loopback."""
    (folder := tmp_path / "published").mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "labels"),
    [("cifar10", ["a", "b"]), ("mnist", [0, 1]), ("fashion-mnist", ["T-shirt/top", "Trouser"])],
)
def test_a_recipe_downloads_only_when_asked_and_only_the_listed_files(
    name, labels, publisher, tmp_path
):
    published, address = publisher
    own, _, listed = (DATASETS / f"{name}.toml").read_text().partition("[downloads]\n")
    files = [published / line.split('"')[1].rpartition("/")[2] for line in listed.splitlines()]
    for file in files:
        rows = PIXELS[..., 0] if "images" in file.name else np.arange(6, dtype=np.uint8)
        cifar_archive(file) if name == "cifar10" else write_idx(file, rows)
    lines = [f'"{address}/{f.name}" = "{hashlib.md5(f.read_bytes()).hexdigest()}"\n' for f in files]
    (tmp_path / "datasets").mkdir()
    (recipe := tmp_path / "datasets/r.toml").write_text(f"{own}[downloads]\n{''.join(lines)}")
    assert "--download" in ingest(recipe)[0].stderr
    assert not (tmp_path / "data").exists()

    sound = files[0].read_bytes()
    files[0].write_bytes(sound[:-1])
    assert "not the file that the recipe lists" in ingest(recipe, "--download")[0].stderr
    files[0].unlink()
    assert "404" in ingest(recipe, "--download")[0].stderr
    assert not list(tmp_path.glob("data/copies/*/*"))
    files[0].write_bytes(sound)
    assert ingest(recipe, "--download")[1].y.values[:2].tolist() == labels
    files[0].unlink()  # the copy is kept
    assert ingest(recipe, "--download", "--part=test", store=tmp_path / "t")[1].x.shape[0] == 6


def test_a_split_is_seeded_keeps_names_and_finishes_after_a_stop(tmp_path):
    table = tmp_path / "t.csv"
    table.write_text("n,kind\n" + "".join(f"{i},{'ab'[i // 50]}\n" for i in range(100)))
    options = ("--label=kind", "--test-fraction=0.3")
    finished, train = ingest(table, *options)
    test = xarray.open_zarr(tmp_path / "out-test.zarr", consolidated=False).load()
    assert sorted([*train.x.values[:, 0], *test.x.values[:, 0]]) == list(range(100))
    assert (len(test.y), set(test.y.values), list(test.feature.values)) == (30, {"a", "b"}, ["n"])
    assert "2 classes in kind: a, b." in finished.stdout
    assert "already holds" in ingest(table, *options)[0].stderr
    (tmp_path / "out-test.zarr").rename(tmp_path / "first")
    assert "already holds" in ingest(table, *options, "--seed=1")[0].stderr
    assert ingest(table, *options)[0].exit_code == 0
    assert xarray.open_zarr(tmp_path / "out-test.zarr", consolidated=False).equals(test)


def test_rows_of_arrays_with_nan_are_named_or_dropped(tmp_path):
    np.save(tmp_path / "x.npy", [[1, 2], [np.nan, 4], [5, 6]])
    np.save(tmp_path / "y.npy", [0.5, 1.5, 2.5])
    options = (tmp_path / "x.npy", "--label", tmp_path / "y.npy")
    assert "x.npy, row 1" in ingest(*options)[0].stderr
    finished, data = ingest(*options, "--missing=drop")
    assert data.y.values.tolist() == [0.5, 2.5]
    assert "Dropped 1 row(s)" in finished.stdout
