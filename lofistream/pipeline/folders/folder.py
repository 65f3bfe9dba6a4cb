"""The run folder. docs/formats.md describes what is in it."""

import json
import re
from contextlib import AbstractContextManager, nullcontext
from itertools import product
from pathlib import Path
from typing import Any

from lofistream.data.lease import LEASES, is_alive, last_report
from lofistream.data.places import (
    entries,
    get,
    is_url,
    place,
    put,
    remove,
    remove_if_empty,
)
from lofistream.data.stores import require_path
from lofistream.data.writing import discard, is_vacant, output_path
from lofistream.errors import InputError
from lofistream.naming import digest
from lofistream.version import FORMAT, VERSION

CHECKPOINTS = ".lofistream-checkpoints"
RUN_AGAIN = "Run the same command again to recompute it."
# Only entries with names like these are ever deleted.
_OURS = re.compile(
    r"(?P<stage>(intake|estimator|layer\d+|spectrum|interim|correction|readout)-[0-9a-f]{16})(-\w+)?\.zarr(\.[0-9a-f]{8}\.partial)?"
)


class RunFolder:
    shared = False  # whether other runs use its stages

    def __init__(
        self, location: str | Path, scratch: str | Path | None = None, kind: str = "run"
    ) -> None:
        """Refuses a folder that holds anything but its `kind`: run or sweep. Changes nothing."""
        self.path = output_path(location)
        self.models, self.features = self.path / "model", self.path / "features"
        self.checkpoints = self.path / CHECKPOINTS
        self._scratch_name = f"lofistream-{digest(str(self.path))}"
        if scratch:
            self.features = output_path(scratch) / self._scratch_name
        if not self._is_ours(kind) or self.read("sweep.json" if kind == "run" else "run.json"):
            raise InputError(
                f"{self.path} already holds something else, which will not be overwritten. "
                "Choose a new or empty folder for --out."
            )

    def claim(self, path: Path) -> AbstractContextManager[Any]:
        """To be held while making `path`. A run has its folder to itself."""
        return nullcontext()

    def record(self, stage: str) -> Path:
        return self.models / f"{stage}.zarr"

    def store(self, stage: str, features: str) -> Path:
        return self.features / f"{stage}-{features}.zarr"

    def read(self, name: str) -> dict[str, Any]:
        """One of our JSON files; empty if it is absent, damaged, or not ours."""
        try:
            content = json.loads(get(self.path / name))
            header = dict(content["lofistream"])
            seal = header.pop("seal", None)
            if seal and seal != digest({**content, "lofistream": header}):
                return {}
            newer = header["format"] > FORMAT
        except (
            FileNotFoundError,
            NotADirectoryError,
            IsADirectoryError,
            ValueError,
            KeyError,
            TypeError,
        ):
            return {}
        if newer:
            raise InputError(f"{self.path} was written by a newer lofistream. Upgrade to use it.")
        return content

    def write(self, name: str, content: dict[str, Any]) -> dict[str, Any]:
        header: dict[str, Any] = {"format": FORMAT, "version": VERSION}
        body = {key: value for key, value in content.items() if key != "lofistream"}
        content = {"lofistream": header, **body}
        header["seal"] = digest(content)
        put(self.path / name, json.dumps(content, indent=2, allow_nan=False) + "\n")
        return content

    def refuse_as_input(self, locations: list[str]) -> None:
        for location, folder in product(locations, (self.features, self.path / "features")):
            if f"{place(location)}/".startswith(
                f"{folder if is_url(folder) else folder.resolve()}/"
            ):
                raise InputError(
                    f"{location} is among the features of {self.path}, which a run there would "
                    "delete. Choose another --out, or move the store."
                )

    def scratches(self) -> list[str]:
        """Every folder outside this one where its runs may have left features."""
        known = {*self.read("run.json").get("scratch", ()), str(self.features)}
        return sorted(each for each in known if each.endswith(self._scratch_name))

    def prune(self, stages: list[str], *, keep_features: bool) -> None:
        """Delete checkpoints, the stages of earlier settings, and features that are not kept."""
        kept = set(stages if keep_features else ())
        folders = dict.fromkeys([self.path / "features", *map(place, self.scratches())], kept)
        for folder, names in {**folders, self.models: set(stages)}.items():
            for entry in entries(folder):
                if (ours := _OURS.fullmatch(entry.name)) and (
                    entry.suffix == ".partial" or ours["stage"] not in names
                ):
                    discard(entry)
            remove_if_empty(folder)
        remove(self.checkpoints)

    def _is_ours(self, kind: str) -> bool:
        """Any one sign will do, since another may be damaged."""
        return (
            is_vacant(self.path)
            or bool({LEASES, CHECKPOINTS} & {entry.name for entry in entries(self.path)})
            or any(self.read(f"{name}.json") for name in (kind, "result", "job"))
            or any(_OURS.fullmatch(entry.name) for entry in entries(self.models))
        )


def running_points(sweep: RunFolder) -> list[Path]:
    return [point for point in entries(sweep.path / "points") if is_alive(last_report(point))]


def is_run_folder(path: Path) -> bool:
    signs = {"run.json", "result.json", "sweep.json", "job.json", LEASES, CHECKPOINTS}
    return bool(signs & {entry.name for entry in entries(path)})


def existing_folder(location: str | Path) -> RunFolder:
    """Of a run, a sweep or a sweep's point."""
    if not is_url(path := output_path(location)):
        require_path(path)
    if not is_run_folder(path):
        raise InputError(
            f"{path} is not a run folder. Give the folder that `run` wrote with --out."
        )
    folder = RunFolder(path, kind="sweep" if (path / "sweep.json").exists() else "run")
    if folder.read("result.json").get("in_sweep"):
        folder.models = path.parent.parent / "model"
    return folder
