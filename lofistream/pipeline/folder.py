"""The run folder. docs/formats.md describes what is in it."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import locket

from lofistream.data.stores import require_path
from lofistream.data.writing import is_vacant, output_path
from lofistream.errors import InputError
from lofistream.lofi.model import Model
from lofistream.naming import digest
from lofistream.pipeline.records import load_record
from lofistream.version import FORMAT, VERSION

_LOCK = ".lofistream-lock"
# Only entries with names like these are ever deleted.
_OURS = re.compile(
    r"(?P<stage>(intake|layer\d+|spectrum|readout)-[0-9a-f]{16})(-\w+)?\.zarr(\.[0-9a-f]{8}\.partial)?"
)


class RunFolder:
    shared = False  # whether other runs use its stages

    def __init__(
        self, location: str | Path, scratch: str | Path | None = None, kind: str = "run"
    ) -> None:
        """Refuses a folder that holds anything but its `kind`: run or sweep. Changes nothing."""
        self.path = output_path(location)
        self.models, self.features = self.path / "model", self.path / "features"
        if scratch:
            self.features = output_path(scratch) / f"lofistream-{digest(str(self.path))}"
        ours = is_vacant(self.path) or (self.path / _LOCK).exists() or self.read(f"{kind}.json")
        if not ours or self.read("sweep.json" if kind == "run" else "run.json"):
            raise InputError(
                f"{self.path} already holds something else, which will not be overwritten. "
                "Choose a new or empty folder for --out."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system lets go of the lock when its process dies, so a kill never blocks a resume."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = locket.lock_file(self.path / _LOCK, timeout=0)
        try:
            lock.acquire()
        except locket.LockError:
            raise InputError(
                f"Another run is writing to {self.path}. Wait for it, or choose another folder."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def claim(self, path: Path) -> AbstractContextManager[Any]:
        """To be held while making `path`. A run has its folder to itself."""
        return nullcontext()

    def record(self, stage: str) -> Path:
        return self.models / f"{stage}.zarr"

    def store(self, stage: str, features: str) -> Path:
        return self.features / f"{stage}-{features}.zarr"

    def read(self, name: str) -> dict[str, Any]:
        """One of our JSON files; empty if it is absent, or is not ours."""
        try:
            content = json.loads((self.path / name).read_bytes())
            version = content["lofistream"]["format"]
        except (OSError, ValueError, KeyError, TypeError):
            return {}
        if version > FORMAT:
            raise InputError(f"{self.path} was written by a newer lofistream. Upgrade to use it.")
        return content

    def write(self, name: str, content: dict[str, Any]) -> dict[str, Any]:
        content = {"lofistream": {"format": FORMAT, "version": VERSION}, **content}
        draft = self.path / f"{name}.partial"
        draft.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")
        draft.replace(self.path / name)
        return content

    def prune(self, stages: list[str], *, keep_features: bool) -> None:
        """Delete the stages of earlier settings, and features that are not to be kept."""
        kept = set(stages if keep_features else ())
        places = {self.models: set(stages), self.path / "features": kept, self.features: kept}
        for place, names in places.items():
            for entry in place.glob("*"):
                if (ours := _OURS.fullmatch(entry.name)) and (
                    entry.suffix == ".partial" or ours["stage"] not in names
                ):
                    shutil.rmtree(entry)
            if place.exists() and is_vacant(place):
                place.rmdir()

    def model(self, stages: list[str], **code: Any) -> Model:
        intake, *rest = (load_record(self.record(stage), **code) for stage in stages)
        readout = rest.pop() if stages[-1].startswith("readout") else None
        return Model(intake, tuple(rest), readout)


def load(location: str | Path, *, allow_code: bool = False) -> Model:
    """The model of a finished run.

    A model with an activation of your own imports it, which runs code, only with `allow_code`.
    """
    require_path(path := output_path(location))
    if not (path / "run.json").exists():
        raise InputError(
            f"{path} is not a run folder. Give the folder that `run` wrote with --out."
        )
    folder = RunFolder(path)
    if not (result := folder.read("result.json")):
        raise InputError(
            f"The run in {path} has not finished. Run the same command again to resume it."
        )
    if result.get("in_sweep"):
        folder.models = path.parent.parent / "model"
    model = folder.model(result["stages"], allow_code=allow_code)
    model.result.update(result)
    return model
