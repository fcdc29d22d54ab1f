"""Transformations of batches between the input generator and the model."""

from t2r.preprocessors.abstract_preprocessor import AbstractPreprocessor
from t2r.preprocessors.chained_preprocessor import ChainedPreprocessor
from t2r.preprocessors.discretization import Discretize
from t2r.preprocessors.image_preprocessor import ImagePreprocessor
from t2r.preprocessors.meta_preprocessor import MetaPreprocessor
from t2r.preprocessors.noop_preprocessor import NoOpPreprocessor
from t2r.preprocessors.normalization import Normalize
from t2r.preprocessors.numpy_preprocessor import NumpyPreprocessor
from t2r.preprocessors.spec_transformation_preprocessor import SpecTransformationPreprocessor
from t2r.preprocessors.statistics import Statistics
from t2r.preprocessors.text_preprocessor import TextPreprocessor
from t2r.preprocessors.tpu_preprocessor_wrapper import TPUPreprocessorWrapper
from t2r.text import Tokenizer

__all__ = [
    "AbstractPreprocessor",
    "ChainedPreprocessor",
    "Discretize",
    "ImagePreprocessor",
    "MetaPreprocessor",
    "NoOpPreprocessor",
    "Normalize",
    "NumpyPreprocessor",
    "SpecTransformationPreprocessor",
    "Statistics",
    "TPUPreprocessorWrapper",
    "TextPreprocessor",
    "Tokenizer",
]
