"""The binary versions of CIFAR-10 and CIFAR-100: the archive, its folder, or one batch."""

import os
import re
import tarfile
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.tile import Field
from lofistream.data.files.file_bytes import Bytes, damaged, file_path
from lofistream.data.reading import Request, option
from lofistream.data.source import ReadCost, Reader, Source
from lofistream.data.wrappers import Named
from lofistream.errors import InputError, suggest
from lofistream.naming import digest

BATCH = re.compile(r"(data_batch_\d|test_batch|train|test)\.bin")
_PICKLED = re.compile(r"data_batch_\d|test_batch|batches\.meta|meta")
_SHAPE = (3, 32, 32)
_PIXELS = 3 * 32 * 32
# A record's leading bytes, and the file that names the values of each.
_LABELS = {
    10: {"label": "batches.meta.txt"},
    100: {"coarse": "coarse_label_names.txt", "fine": "fine_label_names.txt"},
}


@dataclass(frozen=True)
class _Member:
    file: Bytes
    offset: int
    size: int


class Batches(Source):
    def __init__(self, members: list[_Member], leading: int, label: int | None) -> None:
        self._members, self._leading, self._label = members, leading, label
        self._starts = np.cumsum([0, *(m.size // (leading + _PIXELS) for m in members)]).tolist()
        self.rows, self.fields = self._starts[-1], {"x": Field((32, 32, 3), np.dtype(np.uint8))}
        if label is not None:
            self.fields |= {"y": Field((), np.dtype(np.uint8))}

    def reader(self) -> Reader:
        size = self._leading + _PIXELS

        def read(start: int, stop: int) -> dict[str, np.ndarray]:
            pieces = []
            for member, first, last in zip(
                self._members, self._starts, self._starts[1:], strict=False
            ):
                if (low := max(start, first)) < (high := min(stop, last)):
                    offset = member.offset + (low - first) * size
                    pieces.append(member.file.read(offset, (high - low) * size))
            records = np.frombuffer(b"".join(pieces), np.uint8).reshape(stop - start, size)
            planes = records[:, self._leading :].reshape(-1, *_SHAPE)
            x = np.stack([planes[:, channel] for channel in range(3)], axis=-1)
            return {"x": x} | ({} if self._label is None else {"y": records[:, self._label].copy()})

        return read

    def read_cost(self, rows: int) -> ReadCost:
        rate = 1e9 if self._members[0].file.seekable else 1e8
        return ReadCost(_PIXELS / rate, 5 * rows * _PIXELS)

    def fingerprint(self) -> str:
        return digest([(m.file.fingerprint(), m.offset) for m in self._members], self._label)

    def locations(self) -> list[str]:
        return sorted({member.file.location for member in self._members})


def cifar_archive(location: str, request: Request) -> Source:
    file, members = Bytes(location), {}
    with file.opened() as stream:
        try:
            with tarfile.open(fileobj=stream, mode="r:") as archive:
                for entry in filter(tarfile.TarInfo.isfile, archive):
                    name = os.path.basename(entry.name)
                    members[name] = _Member(file, entry.offset_data, entry.size)
        except tarfile.TarError as error:
            raise damaged(location, error) from None
        stream.read(2**20)  # to the end, where the checksum is
    return _open(location, members, request, None)


def cifar_files(folder: str, request: Request, batch: str | None = None) -> Source:
    members = {
        entry.name: _Member(Bytes(str(entry)), 0, entry.stat().st_size)
        for entry in file_path(folder).iterdir()
        if entry.suffix in (".bin", ".txt")
    }
    return _open(folder, members, request, batch)


def is_pickled_cifar(name: str) -> bool:
    return bool(_PICKLED.fullmatch(name))


def pickled(where: str) -> InputError:
    return InputError(
        f"{where} is pickled, and pickles can run code, so they are never loaded. For CIFAR, "
        "download the binary version; save other data as .npz or Parquet."
    )


def _open(where: str, members: dict[str, _Member], request: Request, batch: str | None) -> Source:
    if not (batches := sorted(filter(BATCH.fullmatch, members))):
        if any(map(is_pickled_cifar, members)):
            raise pickled(where)
        raise InputError(f"{where} holds no CIFAR batches. Unpack it, and give what is inside.")
    request.refuse_other_options("CIFAR", ())
    if batch:
        request.refuse_parts()
    of_part = {"train": ("data", "train"), "test": ("test",)}.get(request.part, ())
    if not (chosen := [batch] if batch else [n for n in batches if n.startswith(of_part)]):
        raise InputError(f"{where} has no {request.part} batch. Check {option('part')}.")
    labels = _LABELS[10 if "batch" in chosen[0] else 100]
    for name in chosen:
        if members[name].size % (len(labels) + _PIXELS):
            raise damaged(f"{where}/{name}", "it does not hold a whole number of images")
    wanted = (request.files.label_names or list(labels))[-1].lower()
    if (key := wanted.removesuffix("s").removesuffix("_label")) not in labels:
        raise InputError(f"{where} has no label {wanted!r}. {suggest(wanted, labels)}")
    label = None if request.labelled is False else list(labels).index(key)
    source: Source = Batches([members[name] for name in chosen], len(labels), label)
    if label is not None and (names := members.get(labels[key])):
        text = names.file.read(names.offset, min(names.size, 2**16)).decode(errors="replace")
        source = Named(source, text.split(), labels[key])
    source.notes = () if batch else (f"Read {', '.join(chosen)}: the {request.part} part.",)
    return source
