"""Converts between (features, labels) and one struct whose keys are paths, such as 'labels/y'."""

from collections.abc import Mapping

from t2r.specs import TensorSpecStruct, flatten_spec_structure


def flatten_batch(batch: tuple[object, object]) -> TensorSpecStruct:
    """Returns the tensors, arrays or specs of (features, labels) by path. Labels may be None."""
    features, labels = batch
    return flatten_spec_structure({"features": features, "labels": labels})


def unflatten_batch(values: Mapping[str, object]) -> tuple[TensorSpecStruct, TensorSpecStruct]:
    """Returns (features, labels) for `values` by path. A group without values is empty."""
    struct = TensorSpecStruct(values)
    return TensorSpecStruct(struct.get("features", {})), TensorSpecStruct(struct.get("labels", {}))
