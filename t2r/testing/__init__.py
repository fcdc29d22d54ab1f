"""Assertions for unit tests of models and preprocessors."""

from t2r.testing.models import check_model
from t2r.testing.specs import assert_specs_equal

__all__ = ["assert_specs_equal", "check_model"]
