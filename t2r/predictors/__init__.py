"""Runs trained models on NumPy arrays. Importing this package does not import TensorFlow."""

from t2r.predictors.abstract_predictor import AbstractPredictor
from t2r.predictors.checkpoint_predictor import CheckpointPredictor
from t2r.predictors.ensemble_predictor import EnsemblePredictor
from t2r.predictors.exported_predictors import ExportedSavedModelPredictor, LiteRTPredictor, load

__all__ = [
    "AbstractPredictor",
    "CheckpointPredictor",
    "EnsemblePredictor",
    "ExportedSavedModelPredictor",
    "LiteRTPredictor",
    "load",
]
