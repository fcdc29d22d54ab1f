"""Compares t2r with Tensor2Robot's recorded behavior, and lists the intentional differences."""

import builtins
import collections
import functools
import json
import operator
import pickle

import numpy as np
import pytest
import tensorflow as tf

from t2r.specs import ExtendedTensorSpec as Spec
from t2r.specs import TensorSpecStruct as Struct
from t2r.specs import tensorspec_utils
from tests.fixtures.shared_data import convert_to_plain, decode_value, load_cases


def create_constant_array(size, value):
    return np.full(size, value, np.float32)


SPEC_A, SPEC_B, SPEC_C = Spec([1], name="a"), Spec([2], name="b"), Spec([3], tf.int64, "c")
SPEC_WITH_ALL_FIELDS = Spec([3], tf.float32, "n", True, True, None, "d", 2.0)
OPERATIONS = {
    "spec_equal": operator.eq,
    "spec_hash": hash,
    "spec_construct": lambda spec: spec,
    "from_spec": Spec.from_spec,
    "spec_pickle_round_trip": lambda spec: pickle.loads(pickle.dumps(spec)),
    "spec_proto_round_trip": lambda spec: Spec(**json.loads(json.dumps(spec.to_dict()))),
}
T2R_RESULTS = {
    "flatten_same_name_other_dataset": Struct(
        x=Spec([1], name="a", dataset_key="d1"), y=Spec([2], name="a", dataset_key="d2")
    ),
    "flatten_path_collision": ValueError,
    "pack_unsorted_flat_dict": {"z": create_constant_array(1, 1), "b": create_constant_array(2, 2)},
    "pack_unsorted_flat_ordered_dict": collections.OrderedDict(
        z=create_constant_array(1, 1), b=create_constant_array(2, 2)
    ),
    "vpack_unequal_batch": ValueError,
    "vpack_unsorted_flat_dict_same_shape": {
        "z": create_constant_array(1, 26),
        "a": create_constant_array(1, 1),
    },
    "vpack_unsorted_flat_dict_other_shape": {
        "z": create_constant_array(1, 1),
        "b": create_constant_array(2, 2),
    },
    "required_nested": Struct({"m/a": SPEC_A}),
    "replace_dtype_nested_dict": Struct({"m/a": Spec([1], tf.bfloat16, "a")}),
    "copy_unnamed_prefix": Struct(u=Spec([1], name="p/u"), v=Spec([2], name="p/v")),
    "copy_varlen_batch": (
        "TensorSpecStruct",
        {"v": Spec([4, 3], name="v").to_dict() | {"varlen_default_value": 0.0}},
    ),
    "seqlen_optional_dataset": Struct(
        s=Spec([2], name="s", is_sequence=True, is_optional=True, dataset_key="d"),
        s_length=Spec([], tf.int64, "s_length", is_optional=True, dataset_key="d"),
    ),
    "seqlen_unnamed": Struct(s=Spec([2], is_sequence=True), s_length=Spec([], tf.int64)),
    "equal_unknown_dims": True,
    "equal_none": False,
    "spec_hash": hash(tf.TensorSpec([1])),
    "proto_round_trip": SPEC_WITH_ALL_FIELDS,
    "proto_unknown_dim": Spec([None, 2]),
}
KEYS = ["train/img", "train/act", "test/img", "magic"]
T2R_STEP_RESULTS = {
    "struct_delete_missing": {2: KeyError},
    "struct_contains": {1: True, 2: Struct(img=SPEC_A, act=SPEC_B), 4: True, 5: False, 6: SPEC_A},
    "struct_leaf_over_subtree": {
        0: ValueError,
        1: KEYS,
        2: Struct(img=SPEC_A, act=SPEC_B),
        3: ValueError,
        4: KEYS,
        5: Struct(img=SPEC_A),
    },
}
STRUCT_OPERATIONS = {
    "getattr": getattr,
    "setattr": setattr,
    "delattr": delattr,
    "getitem": operator.getitem,
    "setitem": operator.setitem,
    "delitem": operator.delitem,
    "contains": operator.contains,
    "get": lambda struct, key: struct.get(key),
    "keys": lambda struct: list(struct.keys()),
    "len": len,
}


def decode_outcome(outcome):
    return (
        getattr(builtins, outcome["raises"])
        if "raises" in outcome
        else decode_value(outcome["result"])
    )


def assert_outcome(operation, expected):
    if isinstance(expected, type):
        with pytest.raises(expected):
            operation()
        return None
    result = operation()
    assert convert_to_plain(result) == convert_to_plain(expected)
    return result


@pytest.mark.parametrize("case", load_cases("spec_utils"))
def test_spec_function_matches_tensor2robot(case):
    assert (case["id"] in T2R_RESULTS) == (case["verdict"] == "bug") or case["verdict"] == "trap"
    function = OPERATIONS.get(case["op"]) or getattr(tensorspec_utils, case["op"])

    def call_function():
        arguments = [decode_value(argument) for argument in case["args"]]
        result = function(*arguments, **case["kwargs"])
        assert convert_to_plain(arguments[0]) == convert_to_plain(decode_value(case["args"][0]))
        return result

    assert_outcome(call_function, T2R_RESULTS.get(case["id"], decode_outcome(case)))


@pytest.mark.parametrize("case", load_cases("struct"))
def test_struct_matches_tensor2robot(case):
    structs_by_name = {"root": decode_value(case["initial"])}
    for index, step in enumerate(case["steps"]):
        arguments = [
            structs_by_name[step["on"]],
            *(decode_value(step[field]) for field in ("key", "value") if field in step),
        ]
        expected = T2R_STEP_RESULTS.get(case["id"], {}).get(index, decode_outcome(step))
        operation = functools.partial(STRUCT_OPERATIONS[step["do"]], *arguments)
        structs_by_name[step.get("bind")] = assert_outcome(operation, expected)
