"""Which directions are real, when they emerge, and whether gradient descent finds them."""

from typing import Any

from lofistream.lazy import imported

# Imported on first use. Calls that take a run folder live with the code that opens one.
_HOMES = {
    "alignment": "pipeline.studies.training",
    "spectrum": "pipeline.studies.diagnostics",
    "histogram": "diagnostics.spectra",
    "emergence": "pipeline.studies.diagnostics",
    "measured_emergence": "pipeline.studies.diagnostics",
    "significance": "pipeline.studies.significance",
    "decay": "pipeline.studies.diagnostics",
    "information_exponent": "pipeline.studies.diagnostics",
}
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    return imported(__name__, _HOMES, name)


def __dir__() -> list[str]:
    return sorted(__all__)
