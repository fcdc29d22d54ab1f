"""Validates a training config without training. It implements `t2r check`."""

from t2r.checking.check import check_config
from t2r.checking.report import Report

__all__ = ["Report", "check_config"]
