import copy
import json
import pickle

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from t2r.errors import T2RError
from t2r.schema.spec import ArraySpec
from t2r.specs import ExtendedTensorSpec as Spec
from tests.specs.strategies import SPECS


@given(SPECS | st.just(Spec([None], is_sparse=True)))
def test_spec_copies_keep_every_field(spec):
    clones = [
        Spec(**json.loads(json.dumps(spec.to_dict()))),
        Spec.from_array_spec(spec.array_spec),
        eval(repr(spec), {"ExtendedTensorSpec": Spec, "tf": tf}),
        copy.deepcopy(spec),
        pickle.loads(pickle.dumps(spec)),
    ]
    for clone in clones:
        assert clone.to_dict() == spec.to_dict()
        assert (clone, hash(clone)) == (spec, hash(spec))


def test_spec_equality_compares_only_shape_and_dtype():
    assert Spec([2], name="a") == Spec([2], name="b", is_optional=True) == tf.TensorSpec([2])
    assert Spec([2]) != Spec([3])
    assert Spec([2]) != Spec([2], tf.int32)


def test_from_spec_adds_batch_axis_to_array_spec():
    spec = Spec.from_spec(Spec([3], varlen_default_value=0), batch_size=-1)
    assert spec.array_spec == ArraySpec((None, 3), varlen_default_value=0)


def test_from_tensor_maps_bytes_to_string_dtype():
    assert Spec.from_tensor(np.array([b"a", b"bc"])) == Spec([2], tf.string)


def test_from_tensor_keeps_all_axes_and_sets_name():
    spec = Spec.from_tensor(tf.zeros((2, 3), tf.int32), "n")
    assert spec.to_dict() == Spec([2, 3], tf.int32, "n").to_dict()


@pytest.mark.parametrize(
    ("shape", "fields", "message"),
    [
        ([2, 2, 3], {"data_format": "gif"}, "not 'gif'"),
        ([3], {"is_ragged": True}, "requires is_sequence"),
        ([None], {"is_ragged": True, "is_sparse": True}, "both ragged and sparse"),
        ([2, 2], {"varlen_default_value": 0}, "varlen_default_value requires the shape"),
        ([2], {"varlen_clip": True}, "varlen_clip requires"),
        ([2], {"window": (1, 0)}, "window must list strictly increasing"),
    ],
)
def test_spec_rejects_invalid_fields(shape, fields, message):
    with pytest.raises(T2RError, match=message):
        Spec(shape, **fields)
