"""The model in a run folder."""

from pathlib import Path
from typing import Any

from lofistream.data.places import reaching_stores
from lofistream.data.stores import finished_mark
from lofistream.errors import Damaged, InputError
from lofistream.lofi.models.model import Model
from lofistream.multiindex.model import with_recovery
from lofistream.pipeline.folders.folder import RUN_AGAIN, RunFolder, existing_folder
from lofistream.pipeline.folders.records import load_record


@reaching_stores()
def load(location: str | Path, *, allow_code: bool = False) -> Model:
    """The model of a finished run.

    A model with an activation of your own imports it, which runs code, only with `allow_code`.
    """
    folder = existing_folder(location)
    if folder.read("sweep.json"):
        raise InputError(f"{folder.path} is a sweep's folder. Give one of those in its points/.")
    path = folder.path
    if not (result := folder.read("result.json")):
        if (path / "result.json").exists():
            raise Damaged(str(path / "result.json"), f"is damaged, or was edited. {RUN_AGAIN}")
        raise InputError(
            f"The run in {path} has not finished. Run the same command again to resume it."
        )
    try:
        model = stored_model(folder, result["stages"], allow_code=allow_code)
    except InputError as error:
        if lost := [r for r in map(folder.record, result["stages"]) if not r.exists()]:
            raise Damaged(str(lost[0]), f"is missing. {RUN_AGAIN}") from error
        raise
    model.result.update(result)
    return model


def stored_model(folder: RunFolder, stages: list[str], **code: Any) -> Model:
    """The model that these finished `stages` make."""
    parts, before = [], None
    for record in map(folder.record, stages):
        parts.append(load_record(record, **code))
        if (mark := finished_mark(record)).get("follows") != before:
            raise Damaged(str(record), "was fitted on a stage that has since been redone.")
        before = mark.get("content")
    intake, *rest = parts
    recovery = rest.pop(0) if any(s.startswith("estimator") for s in stages) else None
    readout = rest.pop() if stages[-1].startswith("readout") else None
    correction = rest.pop() if any(s.startswith("correction") for s in stages) else None
    layers = correction.applied(rest) if correction else tuple(rest)
    return with_recovery(Model(intake, layers, readout, correction=correction), recovery)
