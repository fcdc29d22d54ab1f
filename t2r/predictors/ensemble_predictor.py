"""Combines several predictors into one."""

import collections
import dataclasses
import os
from collections.abc import Mapping, Sequence

import numpy as np

from t2r.errors import T2RError
from t2r.predictors.abstract_predictor import AbstractPredictor, LoadedModel, Outputs
from t2r.predictors.exported_predictors import resolve_predictor
from t2r.schema.manifest import ACTION_RANGE, Manifest


class EnsemblePredictor(AbstractPredictor):
    """Averages the float outputs of its members, and takes a majority vote for other outputs.

    Args:
        members: Predictors, or paths for `load`. They must have the same inputs and outputs.

    Raises:
        T2RError: There is no member, or the members' specs or vocabularies differ.
    """

    def __init__(self, members: Sequence[AbstractPredictor | str | os.PathLike[str]]) -> None:
        super().__init__()
        self.members = [resolve_predictor(member) for member in members]
        if not self.members:
            raise T2RError("An ensemble requires at least one member.")
        self._model = self._combine_members()

    def predict_each(self, features: Mapping[str, object]) -> Outputs:
        """Returns the members' outputs stacked on a new first axis, to measure disagreement.

        Args:
            features: The same as for `predict`.
        """
        return _stack_outputs([member.predict(features) for member in self.members])

    def _load_changed_model(self) -> LoadedModel | None:
        for member in self.members:
            member.restore()
        # A member may also have been restored directly.
        if [member._model for member in self.members] != self._member_models:
            return self._combine_members()
        for member in self.members:
            if member.last_error:
                raise member.last_error
        return None

    def _combine_members(self) -> LoadedModel:
        models = [member._model for member in self.members]
        manifest = _merge_manifests([model.manifest for model in models])

        def run_members(arrays: list[np.ndarray]) -> Outputs:
            # A member's NaN or infinity propagates to the mean, which `predict` validates.
            outputs = _stack_outputs([model.run(arrays) for model in models])
            return {key: _reduce_member_axis(output) for key, output in outputs.items()}

        self._member_models = models
        return LoadedModel(manifest, run_members)


def _merge_manifests(manifests: list[Manifest]) -> Manifest:
    """Returns the manifest with the lowest step, with an action range that covers all members."""
    expected_signature = _get_signature(manifests[0])
    for manifest in manifests[1:]:
        if (signature := _get_signature(manifest)) != expected_signature:
            raise T2RError(
                f"The members' inputs and outputs differ: {expected_signature} and {signature}."
            )
        if manifest.tokenizers != manifests[0].tokenizers:
            raise T2RError("The members' vocabularies differ.")
    oldest_manifest = min(manifests, key=lambda manifest: manifest.step)
    policies = [manifest.policy for manifest in manifests]
    ranges = [policy[ACTION_RANGE] for policy in policies if ACTION_RANGE in policy]
    if not ranges:
        return oldest_manifest
    action_range = {
        "low": np.min([bounds["low"] for bounds in ranges], 0).tolist(),
        "high": np.max([bounds["high"] for bounds in ranges], 0).tolist(),
    }
    policy = oldest_manifest.policy | {ACTION_RANGE: action_range}
    return dataclasses.replace(oldest_manifest, policy=policy)


def _get_signature(manifest: Manifest) -> list[object]:
    return [
        [(key, spec.dtype, spec.shape or (), spec.window) for key, spec in specs.items()]
        for specs in (manifest.features, manifest.outputs)
    ]


def _stack_outputs(member_outputs: list[Outputs]) -> Outputs:
    return {
        key: np.stack([outputs[key] for outputs in member_outputs]) for key in member_outputs[0]
    }


def _reduce_member_axis(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "fc":
        # In double precision, the mean of equal float32 values is exactly that value.
        return array.mean(0, np.result_type(array, np.float64)).astype(array.dtype)
    votes_by_element = array.reshape(len(array), -1).T.tolist()
    modes = [collections.Counter(votes).most_common(1)[0][0] for votes in votes_by_element]
    return np.array(modes, array.dtype).reshape(array.shape[1:])
