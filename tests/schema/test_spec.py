import json

import numpy as np
import pytest

from t2r.errors import T2RError
from t2r.schema.auxiliary_keys import Auxiliary
from t2r.schema.spec import ArraySpec


def test_to_dict_matches_stored_json():
    assert json.dumps(ArraySpec((2, None), "int64", "a", window=(-1, 0)).to_dict()) == (
        '{"shape": [2, null], "dtype": "int64", "name": "a", "is_optional": false, '
        '"is_sequence": false, "data_format": null, "dataset_key": "", '
        '"varlen_default_value": null, "varlen_clip": false, "window": [-1, 0], '
        '"is_ragged": false, "is_sparse": false}'
    )


@pytest.mark.parametrize("spec", [ArraySpec(None), ArraySpec((2, 3), "uint8", window=(0, 4))])
def test_from_dict_inverts_json_round_trip(spec):
    assert ArraySpec.from_dict(json.loads(json.dumps(spec.to_dict()))) == spec


def test_from_dict_uses_defaults_and_ignores_unknown_fields():
    assert ArraySpec.from_dict({"shape": [3], "dtype": "bool", "x": 1}) == ArraySpec((3,), "bool")


def test_example_shape_includes_time_axis():
    assert ArraySpec((3,), is_sequence=True).example_shape == (None, 3)


def test_example_shape_rejects_unknown_rank():
    with pytest.raises(T2RError, match="unknown rank"):
        _ = ArraySpec(None).example_shape


def test_numpy_dtype_is_object_for_strings():
    assert ArraySpec((), "string").numpy_dtype == np.dtype(object)


@pytest.mark.parametrize(
    ("spec", "is_varlen", "is_unbounded"),
    [
        (ArraySpec((3,)), False, False),
        (ArraySpec((3,), is_sequence=True), False, True),
        (ArraySpec((3,), varlen_default_value=0), True, False),
        (ArraySpec((None, 2)), True, True),
        (ArraySpec((None, None, 3), "uint8", data_format="PNG"), False, False),
    ],
)
def test_spec_classifies_variable_axes(spec, is_varlen, is_unbounded):
    assert (spec.is_varlen, spec.is_unbounded) == (is_varlen, is_unbounded)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (ArraySpec((3,), varlen_default_value=-1), -1),
        (ArraySpec((3,), "string", varlen_default_value="x"), b"x"),
        (ArraySpec((2, 8, 8, 3), "uint8", data_format="png", varlen_default_value=7), 0),
    ],
)
def test_padding_depends_on_dtype_and_format(spec, expected):
    assert spec.padding == expected


def test_get_auxiliary_specs_inherits_name_and_optionality():
    spec = ArraySpec((None,), name="n", is_optional=True, is_sequence=True)
    assert spec.get_auxiliary_specs() == {
        Auxiliary.LENGTH: ArraySpec((), "int64", "n_length", True),
        Auxiliary.STEP_LENGTH: ArraySpec((), "int64", "n_step_length", True, True),
        Auxiliary.PRESENT: ArraySpec((), "bool", "n_present", True, True),
    }


def test_get_auxiliary_specs_has_one_flag_per_window_step():
    assert ArraySpec((2, 5), window=(-1, 0)).get_auxiliary_specs() == {
        Auxiliary.IN_EPISODE: ArraySpec((2,), "bool")
    }
