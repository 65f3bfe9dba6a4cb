"""scikit-learn estimators."""

from lofistream.estimators.lofi import LoFiClassifier, LoFiRegressor, LoFiTransformer

__all__ = ["LoFiClassifier", "LoFiRegressor", "LoFiTransformer"]
