import copy
import pickle

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from t2r.specs import ExtendedTensorSpec, TensorSpecStruct


@pytest.fixture
def struct():
    return TensorSpecStruct(
        z=tf.constant([1.0, 2.0]), arm={"q": tf.constant([3.0, 4.0]), "dq": tf.constant([5.0, 6.0])}
    )


def list_items(struct):
    assert isinstance(struct, TensorSpecStruct)
    return [(key, np.asarray(value).tolist()) for key, value in struct.items()]


def test_struct_passes_through_nest_in_declaration_order(struct):
    doubled_struct = tf.nest.map_structure(lambda x: 2 * x, struct)
    assert list_items(doubled_struct) == [("z", [2, 4]), ("arm/q", [6, 8]), ("arm/dq", [10, 12])]
    assert list_items(tf.nest.map_structure(tf.negative, struct.arm)) == [
        ("q", [-3, -4]),
        ("dq", [-5, -6]),
    ]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_struct_passes_through_tf_function(struct, jit_compile):
    @tf.function(jit_compile=jit_compile)
    def add_entries(root, arm):
        return TensorSpecStruct(sum={"all": root.z + root.arm.q + arm.dq})

    assert list_items(add_entries(struct, struct.arm)) == [("sum/all", [9, 12])]


def test_struct_passes_through_tf_data(struct):
    dataset = tf.data.Dataset.from_tensor_slices(struct).map(lambda value: value.arm).batch(2)
    assert list_items(next(iter(dataset))) == [("q", [3, 4]), ("dq", [5, 6])]


def test_struct_of_specs_is_valid_input_signature(struct):
    specs = TensorSpecStruct({key: ExtendedTensorSpec([None], name=key) for key in struct})
    function = tf.function(lambda value: value.z + value.arm.q, input_signature=[specs])
    assert function(struct).numpy().tolist() == [4, 6]


@pytest.mark.parametrize(
    "copy_struct",
    [
        copy.copy,
        copy.deepcopy,
        TensorSpecStruct.copy,
        lambda value: pickle.loads(pickle.dumps(value)),
    ],
)
def test_copy_of_view_is_detached(copy_struct):
    struct = TensorSpecStruct({"a/x": 1})
    copy_struct(struct.a).y = 2
    assert copy_struct(struct.a) == {"x": 1}
    assert struct == {"a/x": 1}


def test_missing_key_error_suggests_closest_key(struct):
    for error_class in (KeyError, AttributeError):
        with pytest.raises(error_class, match="no key 'arm/dqq'. Did you mean 'arm/dq'"):
            struct.arm["dqq"]


def test_missing_key_error_has_full_key(struct):
    with pytest.raises(KeyError) as error:
        struct.arm["dqq"]
    assert error.value.key == "arm/dqq"


def test_view_propagates_every_mutation_to_root():
    root = TensorSpecStruct({"a/w": 0, "b": 9})
    view = root.a
    view.update(x=1)
    view.setdefault("y", 2)
    view |= {"z": 3}
    assert (view.pop("w"), view.pop("w", None)) == (0, None)
    assert root == {"b": 9, "a/x": 1, "a/y": 2, "a/z": 3}
    view.clear()
    assert root == {"b": 9}
    assert "a" not in root


def test_struct_rejects_key_that_is_value_and_group():
    with pytest.raises(ValueError, match="'a' cannot have both"):
        TensorSpecStruct({"a": 1, "a/b": 2})


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["", "a/", "a/b/"]),
            st.sampled_from(["a/b/x", "a/b/y", "a/x", "c/x", "x"]),
            st.none() | st.integers(),
        )
    )
)
def test_views_match_flat_dict_after_random_edits(edits):
    expected = {"a/b/x": 0}
    root = TensorSpecStruct(expected)
    views = {"": root, "a/": root.a, "a/b/": root.a.b}
    for prefix, key, value in edits:
        if value is not None:
            views[prefix][key] = expected[prefix + key] = value
        else:
            assert views[prefix].pop(key, None) == expected.pop(prefix + key, None)
        for view_prefix, view in views.items():
            assert list(view.items()) == [
                (path.removeprefix(view_prefix), leaf)
                for path, leaf in expected.items()
                if path.startswith(view_prefix)
            ]
