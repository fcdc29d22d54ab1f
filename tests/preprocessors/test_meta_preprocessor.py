import numpy as np

from t2r.data import ArrayInputGenerator, fit_statistics
from t2r.modes import UNADAPTED
from t2r.preprocessors import MetaPreprocessor, Normalize
from t2r.specs import ExtendedTensorSpec as Spec


def test_postprocess_restores_adapted_and_unadapted_outputs():
    base = Normalize(lambda _: {"x": Spec([1])}, lambda _: {"y": Spec([1])}, keys=["y"])
    values = np.float32([[1], [5]])  # The mean is 3 and the standard deviation 2.
    fit_statistics(base, ArrayInputGenerator({"x": values}, {"y": values}))
    outputs = {"y": np.float32([[[0], [1]]]), UNADAPTED: {"y": np.float32([[[2], [-1]]])}}
    actual = MetaPreprocessor(base, 1, 2).postprocess(outputs)
    np.testing.assert_allclose(actual["y"], [[[3], [5]]])
    np.testing.assert_allclose(actual[UNADAPTED]["y"], [[[7], [1]]])
