import numpy as np
import pytest

from t2r.errors import T2RError
from t2r.schema.key_resolver import KeyResolver, parse_slice


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("state", "observation.state"),
        ("state", "steps/obs/State"),
        ("observation/state", "state"),
        ("action", "actions"),
        ("actions", "data/action"),
        ("front", "observation.images.front"),
        ("joint_angle", " Joint  Angle "),
        ("\N{LATIN SMALL LETTER E WITH ACUTE}", "e\N{COMBINING ACUTE ACCENT}"),
    ],
)
def test_find_key_ignores_spelling_differences(name, key):
    assert KeyResolver([key, "time"], "log").find_key(name) == key


@pytest.mark.parametrize("key", ["states", "next/state", "state_0"])
def test_find_key_returns_none_for_different_key(key):
    assert KeyResolver([key], "log").find_key("state") is None


def test_find_key_prefers_exact_key():
    assert KeyResolver(["obs/state", "state", "State"], "log").find_key("state") == "state"


def test_find_key_lists_ambiguous_candidates():
    with pytest.raises(T2RError, match=r"In log, 'state' is ambiguous.*\['obs/state', 'State'\]"):
        KeyResolver(["obs/state", "State", "time"], "log").find_key("state")


def test_require_key_suggests_closest_key():
    with pytest.raises(T2RError, match="log has no column 'stat'. Did you mean 'state'"):
        KeyResolver(["state"], "log").require_key("stat", "column")


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("x", "x{}"),
        ("x", "X {}"),
        ("x", "x.{}"),
        ("x", "x[{}]"),
        ("x1", "x1_{}"),
        ("state", "observation.state_{}"),
        ("action", "actions_{}"),
        ("observation", "observation.{}"),
    ],
)
@pytest.mark.parametrize("first_index", [0, 1])
def test_find_indexed_keys_sorts_by_index(name, template, first_index):
    keys = [template.format(first_index + index) for index in range(12)]
    shuffled_keys = np.random.default_rng(0).permutation(keys).tolist()
    assert KeyResolver(shuffled_keys, "log").find_indexed_keys(name) == keys


@pytest.mark.parametrize("keys", [["x0", "x2"], ["x2", "x3"], ["obs/x_0", "x_0"]])
def test_find_indexed_keys_rejects_gaps_and_duplicates(keys):
    with pytest.raises(T2RError, match=f"columns of 'x' have the indices .*{keys[0]}.*{keys[1]}"):
        KeyResolver(keys, "log").find_indexed_keys("x")


def test_find_indexed_keys_ignores_non_scalar_keys():
    resolver = KeyResolver(["camera_0", "camera_2"], "log")
    assert resolver.find_indexed_keys("camera", is_scalar=lambda key: False) == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("state", [("obs/state", None)]),
        ("state[1:3]", [("obs/state", slice(1, 3))]),
        ("x", [("x_0", slice(None)), ("x_1", slice(None)), ("x_2", slice(None))]),
        ("x[1:]", [("x_1", slice(None)), ("x_2", slice(None))]),
        ("y[0]", [("y[0]", None)]),
        ("z[0]", []),
    ],
)
def test_find_selections_resolves_keys_slices_and_indexed_keys(name, expected):
    resolver = KeyResolver(["obs/state", "x_0", "x_1", "x_2", "y[0]"], "log")
    assert resolver.find_selections(name) == expected


@pytest.mark.parametrize(
    ("name", "last_axis"),
    [("a", None), ("a[4]", slice(4, 5)), ("a[ :2]", slice(0, 2)), ("a[2:]", slice(2, None))],
)
def test_parse_slice_splits_name(name, last_axis):
    assert parse_slice(name) == ("a", last_axis)
