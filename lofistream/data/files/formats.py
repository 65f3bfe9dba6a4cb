"""Telling a path's format, and opening it."""

import os
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from lofistream.data.files import binary, cifar, scientific
from lofistream.data.files.downloads import ensure_copy
from lofistream.data.files.file_bytes import Bytes, damaged, file_path, plain_name
from lofistream.data.files.image_folders import IMAGE_OPTIONS, SUFFIXES, open_images
from lofistream.data.named_arrays import ARRAY_OPTIONS, Container, open_named
from lofistream.data.places import absolute, is_url
from lofistream.data.reading import PART_WORDS, Files, Request, option
from lofistream.data.source import Source
from lofistream.data.stores import require_path, zarr_arrays, zarr_root
from lofistream.data.tables.rows import TABLE_OPTIONS, TEXT_OPTIONS, TableRows
from lofistream.data.tables.table import Table
from lofistream.data.wrappers import Named
from lofistream.errors import InputError, some_of

_SUFFIXES = {
    "text": ".csv .tsv .tab .txt .data .dat .psv",
    "parquet": ".parquet .parq .pq",
    "npy": ".npy",
    "npz": ".npz",
    "hdf5": ".h5 .hdf5 .hdf .he5",
    "netcdf": ".nc .nc4 .cdf .netcdf",
    "tar": ".tar",
    "zip": ".zip",
    "zarr": ".zarr",
    "pickle": ".pkl .pickle .pt .pth .joblib",
    "workbook": ".xlsx .xls .ods",
    "image": " ".join(SUFFIXES),
}
_BY_SUFFIX = {suffix: kind for kind, listed in _SUFFIXES.items() for suffix in listed.split()}
_BY_START = {
    b"PAR1": "parquet",
    b"\x93NUMPY": "npy",
    b"\x89HDF": "hdf5",
    b"CDF": "netcdf",
    b"\x80": "pickle",
}
_IDX_IMAGES = re.compile(r"images([-.]idx)3([-.]ubyte)(\.gz)?$")
_STORE_FILES = ("zarr.json", ".zgroup", ".zarray", "x/zarr.json", "x/.zarray")
_FORMATS = (
    "a Zarr group, CSV or TSV, Parquet, .npy or .npz, HDF5, NetCDF, IDX, a binary CIFAR archive, "
    "or a folder of images"
)


def open_files(request: Request) -> Source:
    location = absolute(request.files.source)
    request = _with(request, source=location)
    ensure_copy(request.files, request.scanner.waiting)
    return as_declared(_open(location, request), request)


def open_frame(frame: Any, request: Request) -> Source:
    from lofistream.data.tables.frame import Frame

    request.refuse_other_options("in memory", TABLE_OPTIONS)
    request.refuse_parts()
    return as_declared(TableRows(Frame(frame), request), request)


def as_declared(source: Source, request: Request) -> Source:
    """With the class names and the task that the user gave."""
    names = request.files.class_names
    names = names[0].split(",") if len(names) == 1 else names
    if names and "y" in source.fields and source.fields["y"].dtype.kind not in "UTS":
        source = Named(source, names, "class_names")
    if request.files.task != "auto":
        source.schema = replace(source.schema, task=request.files.task)
    return source


def _with(request: Request, **changes: object) -> Request:
    return replace(request, files=request.files.model_copy(update=changes))


def kind_by_name(location: str) -> str | None:
    return _BY_SUFFIX.get(os.path.splitext(plain_name(location))[1])


def _open(location: str, request: Request) -> Source:
    kind = _format(location)
    if kind == "folder":
        return _folder(location, request)
    if kind == "cifar":
        return cifar.cifar_files(os.path.dirname(location), request, os.path.basename(location))
    if kind == "tar":
        return cifar.cifar_archive(location, request)
    if kind == "image":
        folder, name = os.path.split(location)
        return _images(folder, [name], request)
    if table := _table(location, kind, request):
        request.refuse_parts()
        return _table_rows(table, kind, request)
    return _arrays(_container(location, kind, request), request)


def _format(location: str) -> str:
    name = plain_name(location)
    kind = "cifar" if cifar.BATCH.fullmatch(name) else kind_by_name(name)
    if is_url(location):
        kind = kind or ("idx" if name.endswith("ubyte") else "zarr")
        if kind != "zarr" and not file_path(location).exists():
            raise InputError(f"{location} does not exist. Check the address.")
        return kind
    require_path(path := Path(location))
    if path.is_dir():
        stored = kind == "zarr" or any((path / file).exists() for file in _STORE_FILES)
        return "zarr" if stored else "folder"
    if not path.is_file():
        raise InputError(f"{location} is a pipe or a device, which can be read only once. Save it.")
    if not kind:
        head = Bytes(location).read(0, 8)
        started = (kind for start, kind in _BY_START.items() if head.startswith(start))
        kind = "idx" if binary.is_idx(head) else next(started, None)
    if kind == "pickle":
        raise cifar.pickled(location)
    if kind == "workbook":
        raise InputError(f"{location} is a workbook. Save its sheet as CSV, and give that file.")
    if not kind:
        raise InputError(f"{location} is not {_FORMATS}. If it is, give it the usual suffix.")
    return kind


def _table(location: str, kind: str, request: Request) -> Table | None:
    if kind == "parquet":
        folder, parts = file_path(location), []
        if is_url(location) and folder.is_dir():
            inside = [str(f)[len(str(folder)) :].lstrip("/") for f in folder.rglob("*")]
            parts = [f"{location.rstrip('/')}/{file}" for file in _parquet_parts(inside)]
        return _parquet(location, parts or [location])
    member = _only_member(location) if kind == "zip" and zarr_root(location) is None else None
    if kind != "text" and not member:
        return None
    from lofistream.data.tables.delimited import DelimitedText  # Arrow is slow to import

    files, like = request.files, request.like
    if request.markers is not None:
        files = files.model_copy(update={"missing_values": list(request.markers)})
    known = [*files.label_names, *files.drop, *(c.name for c in (like.columns if like else ()))]
    return DelimitedText(Bytes(location, member, files.encoding), files, known, request.scanner)


def _parquet(where: str, files: list[str]) -> Table:
    from lofistream.data.tables.parquet import ParquetFiles

    return ParquetFiles(where, files)


def _table_rows(table: Table, kind: str, request: Request) -> Source:
    own = TABLE_OPTIONS if kind == "parquet" else TEXT_OPTIONS
    request.refuse_other_options("a Parquet table" if own is TABLE_OPTIONS else "a table", own)
    return TableRows(table, request)


def _container(location: str, kind: str, request: Request) -> Container:
    if kind == "npy":
        return Container.of(location, {request.files.x: binary.npy_array(Bytes(location))})
    if kind == "idx":
        arrays = {"x": binary.idx_array(Bytes(location))}
        for suffix in ("", ".gz"):
            beside = _IDX_IMAGES.sub(rf"labels\g<1>1\2{suffix}", location)
            if beside != location and "y" not in arrays and file_path(beside).exists():
                arrays["y"] = binary.idx_array(Bytes(beside))
        return Container.of(location, arrays)
    if kind in ("zarr", "zip"):
        return zarr_arrays(location, fill=request.files.absent == "fill")
    openers = {
        "npz": binary.npz_arrays,
        "hdf5": scientific.hdf5_arrays,
        "netcdf": scientific.netcdf_arrays,
    }
    if kind not in openers:
        raise InputError(f"{location} holds no table or array. Give one that does.")
    return openers[kind](location)


def _arrays(container: Container, request: Request) -> Source:
    own = ARRAY_OPTIONS + TEXT_OPTIONS * bool(request.files.labels)
    request.refuse_other_options("made of arrays", own)
    return open_named(container, request, _labels(request, named=False))


def _images(folder: str, listed: list[str], request: Request) -> Source:
    if request.files.label_names and not request.files.labels:
        tables = [file for file in listed if kind_by_name(file) in ("text", "parquet")]
        request = _with(request, labels=f"{folder}/{tables[0]}") if len(tables) == 1 else request
    own = IMAGE_OPTIONS + TEXT_OPTIONS * bool(request.files.labels)
    request.refuse_other_options("a folder of images", own)
    partition = None
    if request.files.partition:
        location = _beside(request.files.partition, request)
        files = Files(source=location, header_line=0 if location.endswith(".txt") else None)
        asked = Request(files, request.scanner)
        partition = _label_file(location, asked, named=True)
    else:
        request.refuse_parts()
    return open_images(folder, listed, request, _labels(request, named=True), partition)


def _labels(request: Request, *, named: bool) -> Source | None:
    if not request.files.labels or request.labelled is False:
        return None
    return _label_file(_beside(request.files.labels, request), request, named=named)


def _label_file(location: str, request: Request, *, named: bool) -> Source:
    """A table's labels, perhaps with the name of each row, or a lone array."""
    kind = _format(location)
    if table := _table(location, kind, request):
        return TableRows(table, request, labels_only=True, named=named)
    if named:
        raise InputError(f"{location} must be a table, with a row for each image's file name.")
    container = _container(location, kind, request)
    names = container.names()
    return container.need(names[0] if len(names) == 1 else str(request.files.y), "y").source("y")


def _beside(name: str, request: Request) -> str:
    """A file where it is said to be, or else anywhere in the source's folder."""
    location, folder = absolute(name), Path(request.files.source)
    if is_url(location) or Path(location).exists() or not folder.is_dir():
        return location
    inside = (Path(parent, name) for parent, *_ in os.walk(folder))
    return str(next((path for path in inside if path.is_file()), folder / name))


def _folder(folder: str, request: Request) -> Source:
    listed = _list_files(folder)
    names = {file: os.path.basename(file) for file in listed}
    images = sum(file.lower().endswith(SUFFIXES) for file in listed)
    if 2 * images > len(listed):
        return _images(folder, listed, request)
    if parts := _parquet_parts(listed):
        files = [f"{folder}/{file}" for file in _of_part(folder, parts, request)]
        return _table_rows(_parquet(folder, files), "parquet", request)
    if batches := {os.path.dirname(f) for f in listed if cifar.BATCH.fullmatch(names[f])}:
        return cifar.cifar_files(os.path.join(folder, _sole(folder, sorted(batches))), request)
    if archives := [f for f in listed if re.fullmatch(r"cifar-\d+-binary\.tar.*", names[f])]:
        return cifar.cifar_archive(f"{folder}/{_sole(folder, archives)}", request)
    # Of a file that is there both packed and unpacked, the latter.
    if idx := list(
        {f.removesuffix(".gz"): f for f in listed[::-1] if _IDX_IMAGES.search(f)}.values()
    ):
        chosen = _sole(folder, _of_part(folder, idx, request))
        source = _open(f"{folder}/{chosen}", _with(request, part="auto", has_test=False))
        source.notes = (f"Read {chosen}.", *source.notes)
        return source
    if arrays := [file for file in listed if file.endswith(".npy")]:
        return _arrays(binary.npy_folder(folder, arrays), request)
    if images:
        return _images(folder, listed, request)
    if any(map(cifar.is_pickled_cifar, names.values())):
        raise cifar.pickled(folder)
    held = some_of(sorted({file.partition("/")[0] for file in listed})) or "no files"
    raise InputError(f"{folder} is not {_FORMATS}. It holds {held}; give the data's own path.")


def _of_part(folder: str, files: list[str], request: Request) -> list[str]:
    """Where names tell training files from test files, only those of the part asked for."""
    parts = {
        part: [f for f in files if re.search(rf"(?<![a-z])({word})(?![a-z])", f.lower())]
        for part, word in PART_WORDS.items()
    }
    asked = request.files.part != "auto" or request.files.has_test
    if sum(map(bool, parts.values())) < 2 and not asked:
        return files
    if not parts[request.part]:
        raise InputError(f"{folder} has no file of the {request.part} part. See {option('part')}.")
    return parts[request.part]


def _sole(folder: str, found: list[str]) -> str:
    if len(found) > 1:
        raise InputError(f"{folder} holds several data sets: {some_of(found)}. Give one of them.")
    return found[0]


def _parquet_parts(files: list[str]) -> list[str]:
    """In natural order, so that part.10 comes after part.9."""
    parts = [
        file
        for file in files
        if kind_by_name(file) == "parquet" and not re.search(r"(^|/)[._]", file)
    ]
    return sorted(parts, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), file))


def _list_files(folder: str) -> list[str]:
    """Sorted paths inside `folder`, without those in hidden folders."""

    def unreadable(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    files: list[str] = []
    for parent, subfolders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX"))]
        for link in filter(Path.is_symlink, (Path(parent, name) for name in subfolders)):
            if Path(parent).resolve().is_relative_to(link.resolve()):
                raise InputError(f"{link} is a link to a folder that it is in. Remove it.")
        inside = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        files += [inside + name for name in names]
    return sorted(files)


def _only_member(location: str) -> str:
    try:
        with file_path(location).open("rb") as file, zipfile.ZipFile(file) as archive:
            names = [n for n in archive.namelist() if not re.search(r"^__MACOSX|/$", n)]
    except zipfile.BadZipFile as error:
        raise damaged(location, error) from None
    if len(names) != 1 or kind_by_name(names[0]) not in ("text", None):
        raise InputError(
            f"{location} holds neither a Zarr store nor just one text table. Unzip it."
        )
    return names[0]
