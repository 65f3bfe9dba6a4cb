"""A folder of images, labelled by its subfolders or by a table."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from lofistream.data.memory import MemoryArray
from lofistream.data.reading import PART_WORDS, PARTS, Request, option
from lofistream.data.source import Source, Zip
from lofistream.errors import InputError, some_of

IMAGE_OPTIONS = ("resize", "channels", "labels", "partition")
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
# A table's labels "y", and in "id" the image that each row is about.
Attributes: TypeAlias = Source | None


def open_images(
    folder: str, listed: list[str], request: Request, labels: Attributes, partition: Attributes
) -> Source:
    """`listed` are all the files in the folder."""
    files = [f for f in listed if f.lower().endswith(SUFFIXES) and "/." not in f"/{f}"]
    by_folder = request.labelled is not False and not labels
    files = _in_class_folders(folder, files, request) if by_folder else files
    notes = []
    if stray := len(listed) - len(files):
        place = " in a class's folder" * by_folder
        notes.append(f"Skipped {stray:,} files that are not images{place}.")
    if partition:
        files, parts = _joined(folder, files, partition, notes)
        names = (str(PARTS.index(request.part)), request.part, request.part[:3], request.part[:5])
        if not (files := [f for f, p in zip(files, parts, strict=True) if str(p).lower() in names]):
            raise InputError(f"No image is in the {request.part} part. Check {option('part')}.")
        notes.append(f"Read the {request.part} part.")
    others = {}
    if labels:
        files, others["y"] = _joined(folder, files, labels, notes, count_rows=not partition)
    elif by_folder:
        others["y"] = np.array([file.partition("/")[0] for file in files], _TEXT)
    if request.identifier is not None:
        others["id"] = np.array(files, _TEXT)
    from lofistream.data.files.images import Images  # so that only images wait for Pillow

    images = Images(folder, files, request)
    source = Zip(images, *(MemoryArray(name, array) for name, array in others.items()))
    source.schema = replace(
        labels.schema if labels else images.schema, resized=images.schema.resized
    )
    source.notes = (*(labels.notes if labels else ()), *notes)
    return source


def _in_class_folders(folder: str, images: list[str], request: Request) -> list[str]:
    if request.files.label_names:
        raise InputError(
            f"{option('y')} names a column, but the images of {folder} have no table. "
            f"Give one with {option('labels')}."
        )
    if not (files := [file for file in images if "/" in file]):
        raise InputError(
            f"{folder} has no subfolder with images. Put each class's images in a subfolder named "
            f"after it, or give a table of labels with {option('labels')}, or --no-label."
        )
    parts = sorted({file.partition("/")[0] for file in files})
    if all(file.count("/") > 1 for file in files):
        raise InputError(
            f"The subfolders of {folder} ({some_of(parts)}) hold more folders, not images. "
            f"Give the folder whose subfolders are the classes, such as {folder}/{parts[-1]}."
        )
    if all(re.fullmatch("|".join(PART_WORDS.values()), part.lower()) for part in parts):
        raise InputError(
            f"The subfolders of {folder} ({some_of(parts)}) are parts of a data set, not classes. "
            "Give one of them, with a subfolder for each class, or with a table of labels in "
            f"{option('labels')}."
        )
    return files


def _joined(
    folder: str, files: list[str], table: Source, notes: list[str], *, count_rows: bool = True
) -> tuple[list[str], np.ndarray]:
    """The files that the table has a row for, and their labels."""
    rows, where = table.reader()(0, table.rows), table.locations()[0]
    named = [name.replace("\\", "/").removeprefix("./") for name in rows["id"].tolist()]
    keys: list[Callable[[str], str]] = [_composed, _name, _stem]
    key = max(keys, key=lambda key: len(set(map(key, named)).intersection(map(key, files))))
    places = {key(name): row for row, name in enumerate(named)}
    if not (matched := [file for file in files if key(file) in places]):
        raise InputError(
            f"No row of {where} names an image in {folder}: its first is about {named[0]!r}. "
            "Put the images' file names in its first column."
        )
    for names, holder in ((named, where), (matched, folder)):
        ((name, count),) = Counter(map(key, names)).most_common(1)
        if count > 1:
            raise InputError(
                f"{holder} has {name!r} {count} times. Give each image one row and one name."
            )
    if unlisted := len(files) - len(matched):
        notes.append(f"Skipped {unlisted:,} image(s) without a row in {where}.")
    if count_rows and (unused := len(named) - len(matched)):
        notes.append(f"{unused:,} row(s) of {where} have no image.")
    return matched, rows["y"][[places[key(file)] for file in matched]]


def _composed(path: str) -> str:
    """As a table's text is; macOS keeps a name's accents apart from their letters."""
    return unicodedata.normalize("NFC", path)


def _name(path: str) -> str:
    return _composed(os.path.basename(path))


def _stem(path: str) -> str:
    name = _name(path)
    return os.path.splitext(name)[0] if name.lower().endswith(SUFFIXES) else name
