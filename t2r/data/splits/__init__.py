"""Keeps a run's evaluation data disjoint from its training data."""

from t2r.data.splits.separation import Split, apply_stored_split, separate_train_and_eval_sets

__all__ = ["Split", "apply_stored_split", "separate_train_and_eval_sets"]
