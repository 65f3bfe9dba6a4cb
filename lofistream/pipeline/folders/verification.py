"""Reading all of a store or a run folder, to find what is damaged."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import zarr

from lofistream.data.chunks import codec_names
from lofistream.data.places import entries, place, reaching_stores
from lofistream.data.stores import (
    COMMIT,
    committed_arrays,
    loose_arrays,
    mark_of,
    open_array,
    open_group,
)
from lofistream.data.zarr_array import RESTORE, ZarrArray
from lofistream.engine.execution import Execution
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.errors import Damaged, format_bytes, some_of
from lofistream.pipeline.folders.folder import RunFolder, existing_folder, is_run_folder

_CHECKSUMS = {"crc32c", "crc32", "adler32", "fletcher32", "gzip", "zlib"}


@dataclass
class Findings:
    faults: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # arrays that carry no checksum
    arrays: int = 0
    size: int = 0

    @property
    def summary(self) -> str:
        return f"read {self.arrays:,} arrays, {format_bytes(self.size)} in all"

    @property
    def remarks(self) -> list[str]:
        text = (
            f"No checksums in {some_of(self.unchecked)}: every chunk is there and decodes, but a "
            "changed value would not show."
        )
        return [text] * bool(self.unchecked)

    @contextmanager
    def noting(self, fix: str = RESTORE) -> Iterator[None]:
        try:
            yield
        except Damaged as damage:
            self.faults.append(str(damage).replace(RESTORE, fix))


@reaching_stores()
def verify(location: str | Path) -> Findings:
    """The first fault of each array or file. Nothing is changed."""
    findings, path = Findings(), place(location)
    with Execution().runner() as runner:
        if is_run_folder(path):
            _verify_folder(existing_folder(path), findings, runner)
        elif loose := loose_arrays(str(path)):
            for where, array in loose.values():
                with findings.noting():
                    _verify_array(array, where, False, findings, runner)
        else:
            _verify_store(path, findings, runner, RESTORE)
    return findings


def _verify_folder(folder: RunFolder, findings: Findings, runner: Runner) -> None:
    points = [existing_folder(p) for p in entries(folder.path / "points") if is_run_folder(p)]
    again = "run the same command again"
    if points:
        again = "the result.json of each point that used it, and run the sweep again"
    stores = [*entries(folder.models), *entries(folder.features), *entries(folder.path)]
    # A folder of per-row state holds a store for each pass, and is none itself.
    stores = [s for at in stores for s in (entries(at) if at.name.endswith("-rows.zarr") else [at])]
    for store in (store for store in stores if store.suffix == ".zarr"):
        _verify_store(
            store, findings, runner, f"Delete {store}{',' if points else ' and'} {again}."
        )
    for each in (folder, *points):
        if (each.path / "run.json").exists() and not (each.path / "result.json").exists():
            findings.faults.append(f"{each.path} has no result.json: the run has not finished.")
        for file in entries(each.path):
            if re.fullmatch(r"(run|result|sweep|job)\.json", file.name) and not each.read(
                file.name
            ):
                findings.faults.append(f"{file} is damaged, or was edited. Run the command again.")
        for stage in each.read("result.json").get("stages", ()):
            if not (record := each.record(stage)).exists():
                findings.faults.append(
                    f"{record} is missing. Delete {each.path / 'result.json'} and run again."
                )


def _verify_store(path: Path, findings: Findings, runner: Runner, fix: str) -> None:
    with findings.noting(fix):
        group = open_group(location := str(path))
        listed = committed_arrays(group, location)
        # By the folder, since Zarr gives up on a listing at the first damaged entry.
        folders = {entry.name for entry in entries(path) if entry.is_dir()}
        for name in sorted({*listed, *(folders or group.array_keys())} - {COMMIT}):
            with findings.noting(fix):
                array = open_array(group, location, name, listed.get(name))
                if array is not None:
                    ours = bool(mark_of(group)) and name in listed
                    _verify_array(array, f"{location}/{name}", ours, findings, runner)
                elif any((path / name / file).exists() for file in ("zarr.json", ".zgroup")):
                    _verify_store(path / name, findings, runner, fix)


def _verify_array(
    array: zarr.Array, location: str, ours: bool, findings: Findings, runner: Runner
) -> None:
    if array.ndim and array.size:
        source = ZarrArray("x", array, location, ours=ours)
        run_once(Features(source), Pass(check_values=False), runner, f"reading {location}")
        findings.arrays += 1
        findings.size += source.rows * source.fields["x"].nbytes
        if not _CHECKSUMS & set(codec_names(array)):
            findings.unchecked.append(location)
