"""Image files as a source."""

import copy
import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageOps

from lofistream.arrays.tile import Field
from lofistream.data.reading import Request, option
from lofistream.data.schema import Schema
from lofistream.data.source import ReadCost, Reader, Source
from lofistream.errors import InputError
from lofistream.naming import digest

# Pillow knows more, some of which start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_ORIENTATION = 0x0112


class Images(Source):
    """x is uint8 [row, height, width, channel]. `files` are paths inside `folder`."""

    def __init__(self, folder: str, files: list[str], request: Request) -> None:
        self._folder, self._files, self._first, self.rows = folder, files, 0, len(files)
        size, channels = request.files.resize, int(request.files.channels or 0)
        self._resize, self._example = (
            bool(size or (request.like and request.like.resized)),
            files[0],
        )
        if len(request.shape) == 3 and request.shape[2] in _MODES:
            size, channels = size or request.shape[:2], channels or request.shape[2]
            self._example = "the training data"
        self._mode = _MODES[channels or (1 if self._all_grey(request) else 3)]
        with self._open(files[0], data := self._bytes(files[0])) as image:
            shape = (*(size or _upright(image).size[::-1]), len(self._mode))
            self._stored_bytes = 4 * image.width * image.height
            self._usual_start = _jpeg_start(image, data, self._mode, shape)
        self.fields = {"x": Field(shape, np.dtype(np.uint8))}
        self.schema = Schema(resized=self._resize)

    def reader(self) -> Reader:
        canvas = Image.new(self._mode, list(self.fields["x"].shape[1::-1]))

        def read(start: int, stop: int) -> dict[str, np.ndarray]:
            files = self._files[start - self._first : stop - self._first]
            pixels = np.frombuffer(b"".join(self._pixels(f, canvas) for f in files), np.uint8)
            return {"x": pixels.reshape(-1, *self.fields["x"].shape)}

        return read

    def read_cost(self, rows: int) -> ReadCost:
        size = self.fields["x"].nbytes
        return ReadCost(1e-4 + self._stored_bytes / 2e8, 2 * rows * size + 4 * self._stored_bytes)

    def fingerprint(self) -> str:
        stats = (os.stat(f"{self._folder}/{file}") for file in self._files)
        stamps = [(s.st_size, s.st_mtime_ns) for s in stats]
        return digest(self._files, stamps, self.fields["x"].shape)

    def part(self, start: int, stop: int) -> Source:
        part = copy.copy(self)
        part._files, part._first = self._files[start - self._first : stop - self._first], start
        return part

    def locations(self) -> list[str]:
        return [self._folder]

    def locate(self, name: str, row: int) -> str:
        return f"{self._folder}/{self._files[row - self._first]}"

    def _pixels(self, file: str, canvas: Image.Image) -> bytes:
        (height, width, _), data = self.fields["x"].shape, self._bytes(file)
        # Parsing a small JPEG's header in Python takes longer than decoding it.
        if self._usual_start and data.startswith(self._usual_start) and b"Exif\0" not in data:
            with suppress(ValueError):  # the usual way says what is wrong
                canvas.frombytes(data, "jpeg", self._mode, "")
                return canvas.tobytes()
        with self._open(file, data) as stored:
            if stored.mode.startswith(("I", "F")):
                raise InputError(
                    f"{self._folder}/{file} has more than 8 bits a pixel, which would be clipped. "
                    "Convert the images to 8 bits, or save them as one .npy array."
                )
            image = _upright(stored)
            if image.mode == "P":  # a palette with transparency converts only by way of RGBA
                image = image.convert("RGBA")
            if image.mode != self._mode:
                image = image.convert(self._mode)
            if image.size != (width, height):
                if not self._resize:
                    raise InputError(
                        f"{self._folder}/{file} is {image.height}x{image.width} (height x width), "
                        f"but {self._example} is {height}x{width}. Give one size for all, such as "
                        f"{option('resize', f'{height}x{width}')}."
                    )
                image = ImageOps.fit(image, (width, height))
            return image.tobytes()

    def _all_grey(self, request: Request) -> bool:
        for file in self._files:
            request.scanner.waiting(f"looking for colour in {self._folder}")
            with self._open(file, None) as image:
                if image.mode not in ("1", "L", "LA"):
                    return False
        return True

    def _bytes(self, file: str) -> bytes:
        try:
            with open(f"{self._folder}/{file}", "rb", buffering=0) as stream:
                return stream.read()
        except OSError as error:
            raise self._unreadable(file, error.strerror) from None

    @contextmanager
    def _open(self, file: str, data: bytes | None) -> Iterator[Image.Image]:
        stream = f"{self._folder}/{file}" if data is None else io.BytesIO(data)
        try:
            with Image.open(stream, formats=_FORMATS) as image:
                yield image
        except InputError:
            raise
        except Image.UnidentifiedImageError:
            raise self._unreadable(file, "its format is unknown") from None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise self._unreadable(file, error) from None

    def _unreadable(self, file: str, cause: object) -> InputError:
        return InputError(
            f"{self._folder}/{file} is not a readable image ({cause}). Replace or remove it."
        )


def _upright(image: Image.Image) -> Image.Image:
    """As a viewer shows it: cameras store pictures sideways, with a tag that says so."""
    return ImageOps.exif_transpose(image) if image.getexif().get(_ORIENTATION, 1) != 1 else image


def _jpeg_start(image: Image.Image, data: bytes, mode: str, shape: tuple[int, ...]) -> bytes:
    """A JPEG's bytes up to its size and channels, if its pixels can be taken as they are."""
    as_wanted = (image.format, image.mode, image.size) == ("JPEG", mode, (shape[1], shape[0]))
    if not as_wanted or image.getexif() or "xmp" in image.info:
        return b""
    frame = re.escape(struct.pack(">HBHHB", 8 + 3 * len(mode), 8, *shape))
    found = list(re.finditer(rb"\xff[\xc0-\xc2]" + frame, data))
    return data[: found[0].end()] if len(found) == 1 else b""
