import numpy as np
import pytest
import xarray
from click.testing import CliRunner
from PIL import Image

from lofistream.cli.main import main

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 8, 3), np.uint8)


@pytest.fixture
def folder(tmp_path):
    for index, pixels in enumerate(PIXELS):
        subfolder = tmp_path / "images" / ("cat", "été $x")[index // 3]
        subfolder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(subfolder / f"{index}.{('png', 'PNG', 'bmp')[index % 3]}")
    return tmp_path / "images"


def ingest(folder, *options):
    store = folder.parent / "out.zarr"
    finished = CliRunner().invoke(
        main, ["ingest", str(folder), str(store), *options], catch_exceptions=False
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
