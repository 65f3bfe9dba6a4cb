"""Gaussian multi-index models: links, their theory, and the estimators."""

from typing import Any

from lofistream.lazy import imported

# Imported on first use, so that the theory does not wait for Dask and Zarr.
_HOMES = {
    "activation_coefficients": "multiindex.theory.activation",
    "random_features_error": "multiindex.theory.random_features",
    "plateau_errors": "multiindex.theory.random_features",
    "giant_step_spike": "multiindex.theory.giant_step",
    "giant_step_bounds": "multiindex.theory.giant_step",
    "two_steps": "multiindex.theory.giant_step",
    "step_alignment": "multiindex.theory.descent",
    "sgd_path": "multiindex.theory.descent",
    "random_features": "multiindex.calls",
    "giant_step": "multiindex.calls",
    "sgd": "multiindex.calls",
    "Link": "data.generators.link",
    "amp": "multiindex.calls",
    "spectral": "multiindex.calls",
    "learned": "multiindex.calls",
    "sir": "multiindex.calls",
    "save": "multiindex.calls",
    "phd": "multiindex.calls",
    "synthetic": "data.generators.multi_index",
    "denoise": "multiindex.denoisers",
    "best_prediction": "multiindex.denoisers",
    "summarize": "multiindex.theory.summary",
    "threshold": "multiindex.theory.recovery",
    "subspaces": "multiindex.theory.recovery",
    "state_evolution": "multiindex.theory.evolution",
    "bayes_error": "multiindex.theory.evolution",
    "grand_staircase": "multiindex.theory.staircase",
    "exponents": "multiindex.theory.hermite",
    "hermite_coefficients": "multiindex.theory.hermite",
    "optimal_weights": "multiindex.theory.preprocessing",
    "spectral_limit": "multiindex.theory.spectrum",
}
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    return imported(__name__, _HOMES, name)


def __dir__() -> list[str]:
    return sorted(__all__)
