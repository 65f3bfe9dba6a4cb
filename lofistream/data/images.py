"""A folder of images, with one subfolder for each class, as a source."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from lofistream.arrays.tile import Field
from lofistream.data.source import ReadCost, Reader, Source
from lofistream.data.stores import require_path
from lofistream.errors import InputError, some_of
from lofistream.naming import digest

SUFFIXES = (
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
)
_TEXT = np.dtypes.StringDType()
_ORIENTATION = 0x0112


class ImageFolder(Source):
    """x is uint8 [row, height, width, channel] and y the subfolder's name, sorted by path.

    There is one channel if every image is grey, and three otherwise. `size` is (height, width).
    """

    def __init__(self, folder: Path, size: tuple[int, int] | None = None) -> None:
        self._folder, self._resize, self._first = folder.absolute(), size is not None, 0
        self._files, self.skipped = _find_images(self._folder)
        self.rows = len(self._files)
        self.classes = sorted({_class_of(file) for file in self._files})
        self._mode = "L" if all(map(self._is_grey, self._files)) else "RGB"
        self._example = self._files[0]
        with self._open(self._example) as image:
            size = size or _upright(image).size[::-1]
        shape = (*size, len(self._mode))
        self.fields = {"x": Field(shape, np.dtype(np.uint8)), "y": Field((), _TEXT)}

    def reader(self) -> Reader:
        def read(start: int, stop: int) -> dict[str, np.ndarray]:
            files = self._files[start - self._first : stop - self._first]
            x = np.empty((len(files), *self.fields["x"].shape), np.uint8)
            for row, file in zip(x, files, strict=True):
                row[...] = self._pixels(file).reshape(row.shape)
            return {"x": x, "y": np.array([_class_of(file) for file in files], _TEXT)}

        return read

    def read_cost(self, rows: int) -> ReadCost:
        size = self.fields["x"].nbytes
        return ReadCost(1e-4 + size / 2e8, (rows + 4) * size)

    def fingerprint(self) -> str:
        stats = ((self._folder / file).stat() for file in self._files)
        return digest(
            self._files, [(s.st_size, s.st_mtime_ns) for s in stats], self.fields["x"].shape
        )

    def part(self, start: int, stop: int) -> Source:
        part = copy.copy(self)
        part._files, part._first = self._files[start - self._first : stop - self._first], start
        return part

    def _pixels(self, file: str) -> np.ndarray:
        height, width, _ = self.fields["x"].shape
        with self._open(file) as stored:
            if stored.mode.startswith(("I", "F")):
                raise InputError(
                    f"{self._folder / file} has more than 8 bits a pixel, which would be clipped. "
                    "Convert the images to 8 bits, or write them to a Zarr store yourself."
                )
            image = _upright(stored)
            if image.mode == "P":  # a palette with transparency converts only by way of RGBA
                image = image.convert("RGBA")
            if image.mode != self._mode:
                image = image.convert(self._mode)
            if image.size != (width, height):
                if not self._resize:
                    raise InputError(
                        f"{self._folder / file} is {image.height}x{image.width} (height x width), "
                        f"but {self._example} is {height}x{width}. "
                        f"Give one size for all, such as --resize {height}x{width}."
                    )
                image = ImageOps.fit(image, (width, height))
            return np.frombuffer(image.tobytes(), np.uint8)

    def _is_grey(self, file: str) -> bool:
        with self._open(file) as image:
            return image.mode in ("1", "L", "LA")

    @contextmanager
    def _open(self, file: str) -> Iterator[Image.Image]:
        path = os.path.join(self._folder, file)
        try:
            with Image.open(path) as image:
                yield image
        except InputError:
            raise
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(
                f"{path} is not a readable image ({error}). Replace or remove it."
            ) from None


def _upright(image: Image.Image) -> Image.Image:
    """As a viewer shows it: cameras store pictures sideways, with a tag that says so."""
    return ImageOps.exif_transpose(image) if image.getexif().get(_ORIENTATION, 1) != 1 else image


def _class_of(file: str) -> str:
    return file.partition(os.sep)[0]


def _find_images(folder: Path) -> tuple[list[str], int]:
    """Sorted paths relative to `folder`, and the number of other files."""
    require_path(folder)
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder with one subfolder of images a class.")
    files, skipped = [], 0
    for parent, subfolders, names in os.walk(folder, onerror=_unreadable, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX"))]
        inside = os.path.relpath(parent, folder)
        images = [n for n in names if n.lower().endswith(SUFFIXES) and not n.startswith(".")]
        if inside != ".":
            files += [os.path.join(inside, name) for name in images]
        skipped += len(names) - (len(images) if inside != "." else 0)
    if not files:
        raise InputError(
            f"{folder} has no subfolder with images. Put each class's images "
            f"({', '.join(SUFFIXES)}) in a subfolder named after it."
        )
    if all(file.count(os.sep) > 1 for file in files):
        parts = sorted({_class_of(file) for file in files})
        raise InputError(
            f"The subfolders of {folder} ({some_of(parts)}) hold more folders, not images. "
            f"Give the folder whose subfolders are the classes, such as {folder / parts[-1]}."
        )
    return sorted(files), skipped


def _unreadable(error: OSError) -> None:
    raise InputError(f"Cannot list {error.filename}: {error.strerror}.")
