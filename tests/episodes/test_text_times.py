import numpy as np
import pytest

from t2r.episodes.text_times import parse_times


@pytest.mark.parametrize(
    "texts",
    [
        ["2024-01-31T23:59:59.5Z", "2024-02-01T00:00:01Z"],
        ["2024/01/31 23:59:59,5", "2024/02/01 00:00:01"],
        [b"2024-10-27 02:59:59.5+02:00", b"2024-10-27 02:00:01+01:00"],
        ["23:59:59.500", "0:00:01"],
    ],
)
def test_parse_times_gives_the_elapsed_time(texts):
    assert np.diff(parse_times(np.array(texts, object))).tolist() == [1_500_000_000]


@pytest.mark.parametrize("text", ["", "noon", "2024-13-01", "01/02/2024 10:00"])
def test_parse_times_returns_none_for_other_text(text):
    assert parse_times(np.array(["2024-01-01", text])) is None
