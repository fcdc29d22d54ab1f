"""Runs training and evaluation steps on devices, behind one protocol."""

from t2r.training.executors.factory import create_executor
from t2r.training.executors.protocol import Executor, StepError, StepOutputs

__all__ = ["Executor", "StepError", "StepOutputs", "create_executor"]
