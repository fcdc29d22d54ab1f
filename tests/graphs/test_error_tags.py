import pytest
import tensorflow as tf

from t2r.graphs.error_tags import create_tag, extract_tag


def test_create_tag_matches_format_of_exported_graphs():
    assert create_tag("Too long.") == "<<Too long.>>"


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (tf.errors.InvalidArgumentError(None, None, "failed: [<<a>>] [<<b>>]"), "a"),
        (UnicodeDecodeError("utf-8", b"\xff <<a>>", 0, 1, "invalid start byte"), "a"),
        (ValueError("<<a>> text"), "a"),
        (ValueError("no tag"), None),
    ],
)
def test_extract_tag_returns_first_payload(error, expected):
    assert extract_tag(error) == expected
