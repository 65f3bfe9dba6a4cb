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
    """Also fit ridge, random features, layer-wise gradient descent and SGD on the same rows. It
    needs test rows."""
    emergence: bool = False
    """Also plot overlap against n, from refits on subsets."""
    alignment: bool = False
    """Also plot how the features of networks trained by gradient descent come to follow LoFi's."""
    all_rows: bool = False
    """Use no subsets of the rows, however long that takes."""
    spectra: list[Count] = Field([], max_length=8)
    """Also show each spectrum on these numbers of rows."""
    feature: Natural | None = None
    """The column of each filter in the activation maps, counted from 0. By default, the first
    eigenvector."""
    methods: list[Method] = Field(list(get_args(Method)), min_length=1)
    """The baselines to train."""
    sgd: dict[str, Any] = Field(default={})
    """A table of training settings for the SGD baseline, such as `{ steps = 300 }`."""
    layerwise: dict[str, Any] = Field(default={})
    """The same for layer-wise gradient descent."""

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
