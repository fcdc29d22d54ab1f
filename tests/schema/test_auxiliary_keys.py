import pytest

from t2r.schema.auxiliary_keys import Auxiliary, find_auxiliary_keys, parse_auxiliary_key


def test_build_key_appends_stored_suffix():
    assert [kind.build_key("a/b") for kind in Auxiliary] == [
        "a/b_length",
        "a/b_step_length",
        "a/b_present",
        "a/b_in_episode",
        "a/b_overlap",
    ]


def test_parse_owner_key_returns_none_for_other_suffix():
    assert Auxiliary.LENGTH.parse_owner_key("wavelength") is None


@pytest.mark.parametrize("kind", Auxiliary)
def test_parse_auxiliary_key_inverts_build_key(kind):
    assert parse_auxiliary_key(kind.build_key("tokens"), {"tokens"}) == ("tokens", kind)


def test_parse_auxiliary_key_requires_existing_owner():
    assert parse_auxiliary_key("path_length", {"path_length", "state"}) is None


def test_parse_auxiliary_key_prefers_longer_owner_key():
    assert parse_auxiliary_key("a_step_length", {"a", "a_step"}) == ("a_step", Auxiliary.LENGTH)


def test_find_auxiliary_keys_lists_only_existing_keys_of_owner():
    assert find_auxiliary_keys("a", {"a", "a_present", "a_length", "b_overlap"}) == {
        Auxiliary.LENGTH: "a_length",
        Auxiliary.PRESENT: "a_present",
    }
