"""Fitted parts of a model as Zarr and JSON. Nothing is pickled, and only listed types are built."""

from pathlib import Path
from typing import Any

import numpy as np

from lofistream.data.generators.gaussian import Level, Truth
from lofistream.data.generators.grammar import Grammar
from lofistream.data.labels import Labels
from lofistream.data.schema import Column, Schema
from lofistream.data.trees import content_digest, load_tree, save_tree
from lofistream.errors import InputError
from lofistream.features.affine import Cast, Project, Standardize
from lofistream.features.convolution import ConvLift, Patches
from lofistream.features.hermite import HermiteLift
from lofistream.features.lift import RandomLift
from lofistream.features.nystrom import KernelLift, Landmarks
from lofistream.features.polynomial import Polynomial
from lofistream.features.positions import Normalize, Pool
from lofistream.features.reversible import Weights
from lofistream.features.structured import StructuredLift
from lofistream.features.weights import Table
from lofistream.linalg.lanczos import Eigenpairs
from lofistream.lofi.correction.task import Correction, Round
from lofistream.lofi.layers.filter import Filter
from lofistream.lofi.layers.layer import Layer
from lofistream.lofi.layers.refinement import Refinement
from lofistream.lofi.layers.significance import Significance
from lofistream.lofi.models.intake import Intake
from lofistream.lofi.outputs import Scores
from lofistream.lofi.readouts.readout import Readout
from lofistream.multiindex.estimator import Recovery
from lofistream.naming import digest
from lofistream.user_code import UserFunction

# These names, and the names of each type's fields, are part of the stored format.
_TYPES = {
    kind.__name__: kind
    for kind in (
        Cast,
        Column,
        ConvLift,
        Correction,
        Eigenpairs,
        Filter,
        Grammar,
        HermiteLift,
        Intake,
        KernelLift,
        Labels,
        Landmarks,
        Layer,
        Level,
        Normalize,
        Patches,
        Polynomial,
        Pool,
        Project,
        RandomLift,
        Readout,
        Recovery,
        Refinement,
        Round,
        Schema,
        Scores,
        Significance,
        Standardize,
        StructuredLift,
        Table,
        Truth,
        Weights,
    )
}


def save_record(path: Path, value: Any, follows: str | None = None) -> None:
    """`follows` is the content of the record that it was fitted on."""

    def describe(part: Any) -> Any:
        if isinstance(part, UserFunction):
            return {"function": part.reference, "folder": part.folder, "source": part.source}
        if isinstance(part, np.generic):
            return {"number": part.item()}
        return {"items": tuple(part.items())} if isinstance(part, dict) else None

    content = digest(follows, content_digest(value))
    save_tree(path, value, "record", describe, content=content, follows=follows)


def load_record(path: Path | str, *, allow_code: bool, code_folder: Path | None = None) -> Any:
    def rebuild(node: dict[str, Any]) -> Any:
        if "function" in node:
            return _function(node, allow_code, code_folder)
        return dict(node["items"]) if "items" in node else node["number"]

    return load_tree(path, _TYPES, rebuild)


def _function(node: dict[str, str], allow_code: bool, folder: Path | None) -> UserFunction:
    reference = node["function"]
    if not allow_code:
        raise InputError(
            f"This model runs the code {reference!r}. If you trust it, load it with "
            "allow_code=True (--allow-code on the command line)."
        )
    function = UserFunction(
        reference, str(folder or (node["folder"] if Path(node["folder"]).is_dir() else "."))
    )
    if function.source != node["source"]:
        raise InputError(
            f"{reference!r} has changed since the model was fitted, so its predictions would too. "
            "Restore that code, or run the pipeline again."
        )
    return function
