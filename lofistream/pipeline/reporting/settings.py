"""What a report is asked for: the command's flags, and a pipeline's [report] table."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Literal, get_args

from pydantic import Field, field_validator

from lofistream.errors import InputError
from lofistream.lofi.training.settings import TrainingSettings
from lofistream.settings import Count, Natural, Settings

# The settings of each twin are in a table of this name.
TWIN_TABLES = {"layer-wise GD": "layerwise", "SGD": "sgd"}
Method = Literal["ridge", "random features", "layer-wise GD", "SGD"]


class ReportSettings(Settings):
    baselines: bool = False
    emergence: bool = False
    alignment: bool = False
    all_rows: bool = False
    spectra: list[Count] = Field([], max_length=8)
    feature: Natural | None = None
    methods: list[Method] = Field(list(get_args(Method)), min_length=1)
    sgd: dict[str, Any] = Field(default={})
    layerwise: dict[str, Any] = Field(default={})

    @field_validator("sgd", "layerwise")
    @classmethod
    def _check_twin(cls, asked: dict[str, Any]) -> dict[str, Any]:
        """The defaults of the rest depend on the data."""
        TrainingSettings.parse({"steps": 10**12, "rate": 1, **asked}, "")
        return asked


def report_table(
    values: Mapping[str, Any], typed: Mapping[str, Any], origin: str
) -> dict[str, Any] | None:
    """The keywords for `report` from a pipeline's `values` and its --set, or None for no report."""
    table = typed.get("report", values.get("report"))
    own = {k.removeprefix("report."): v for k, v in typed.items() if k.startswith("report.")}
    if not isinstance(table, dict | None):
        raise InputError(f"{origin}: report needs a table, headed [report].")
    if table is None and not own:
        return None
    table = deepcopy(table or {})
    for key, value in own.items():
        name, _, inner = key.partition(".")
        if inner and not isinstance(table.setdefault(name, {}), dict):
            raise InputError(f"--set {key}: {name} is a single value, with nothing inside it.")
        (place := table[name] if inner else table).pop(inner or name, None)
        if value is not None:
            place[inner or name] = value
    ReportSettings.parse(table, f"{origin}: report")
    return table
