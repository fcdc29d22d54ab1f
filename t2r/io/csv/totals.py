"""Recognizes the rows of totals or averages that spreadsheets have below their data."""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from t2r.io.csv.grid import Grid

_TOTAL_LABEL = re.compile(r"(?i)((grand |column )?(totals?|totale|sums?)|summe|gesamt|合計|合计):?")
_STATISTIC_LABEL = re.compile(
    r"(?i)(averages?|avg|mean|median|min|minimum|max|maximum|std|stdev|stddev|count)[.:]?"
)
_MAX_FOOTER_ROWS = 8
_MAX_RELATIVE_ERROR = 0.1
_MIN_MATCHING_DIGITS = 6  # In all columns together. Data rarely equals the sums by chance then.
_MIN_OUTLIER_ADDENDS = 3  # With fewer, the counter 1, 2, 3 would end with its sum.
_UNLABELED_MESSAGE = (
    "the row equals the sums of the rows above it. If it is a totals row, remove it or write "
    "'Total' in its first cell. If it is data, add a row below it."
)


class Footer(NamedTuple):
    """The first line below the data, and an error message if that row could also be data."""

    line_number: int
    error: str = ""


def find_footer(
    tail: Grid, read_previous: Callable[[], Iterable[np.ndarray]] | None = None
) -> Footer | None:
    """Returns the rows at the end of a file that summarize the other rows, or None.

    Args:
        tail: The last rows of the file.
        read_previous: Reads `Grid.numbers` of all earlier rows, unless `tail` is the entire file.
            It is called only if the last row has a label or differs much from the rows above it.
    """
    numbers = tail.numbers
    if len(numbers) < 2:
        return None
    if not np.isfinite(numbers[-1]).all() and (labels := _find_labels(tail)):
        return _find_labeled_footer(tail, labels, read_previous or list)
    data, last_row = numbers[:-1], numbers[-1]
    if read_previous is None and not _may_be_sums(data, last_row):
        return None
    cells = tail.get_row(len(data))
    # The id or the time of a totals row may be empty.
    is_missing = [not cell and _is_filled_above(tail, index) for index, cell in enumerate(cells)]
    if read_previous and not (is_missing[0] or _Summary([data]).find_outliers(last_row).any()):
        return None
    summary = _Summary(itertools.chain(read_previous() if read_previous else [], [data]))
    tolerances = summary.compute_tolerances(cells)
    is_match = _match_columns(last_row, summary.sums, tolerances) & (summary.addend_counts > 1)
    if not _is_majority(is_match, last_row, summary.sums):
        return None
    # The digits that a value shares with the previous row, such as a time's, are no evidence.
    magnitudes = np.fmin(np.abs(last_row), np.abs(last_row - data[-1]))[is_match]
    digit_count = np.log10((magnitudes / tolerances[is_match]).clip(1)).sum()
    is_outlier = summary.find_outliers(last_row) & (summary.addend_counts >= _MIN_OUTLIER_ADDENDS)
    is_significant = digit_count >= _MIN_MATCHING_DIGITS or (is_match & is_outlier).any()
    if is_significant and any(is_missing):
        return Footer(int(tail.line_numbers[-1]))
    if is_significant or is_missing[0]:
        return Footer(int(tail.line_numbers[-1]), _UNLABELED_MESSAGE)
    return None


def _is_filled_above(tail: Grid, column: int) -> bool:
    return "" not in tail.get_column(column)[:-1].to_pylist()


def _find_labels(tail: Grid) -> dict[int, tuple[int, str]]:
    """Returns the column and the text of the label of each trailing row that has one."""
    labels = {}
    for row in range(len(tail.numbers) - 1, 0, -1)[:_MAX_FOOTER_ROWS]:
        for column, cell in enumerate(tail.get_row(row)):
            is_label = _TOTAL_LABEL.fullmatch(cell) or _STATISTIC_LABEL.fullmatch(cell)
            if is_label and cell not in tail.get_column(column)[:row].to_pylist():
                labels[row] = column, cell
                break
        else:
            break
    return labels


def _find_labeled_footer(
    tail: Grid,
    labels: dict[int, tuple[int, str]],
    read_previous: Callable[[], Iterable[np.ndarray]],
) -> Footer | None:
    """A label in a column of text could be an id, so the values of its row must confirm it."""
    data = tail.numbers[: min(labels)]
    footer = Footer(int(tail.line_numbers[len(data)]))
    is_numeric = 2 * np.isfinite(data).sum(0) > len(data)
    if any(is_numeric[column] for column, _ in labels.values()):
        return footer
    if not is_numeric.any():
        return None
    summary = _Summary(itertools.chain(read_previous(), [data]))
    for row, (_, label) in labels.items():
        expected = summary.sums
        tolerances = summary.compute_tolerances(tail.get_row(row))
        if not _TOTAL_LABEL.fullmatch(label):
            expected = expected / summary.counts.clip(1)
            tolerances = _get_resolutions(tail.get_row(row))
        values = tail.numbers[row]
        if _is_majority(_match_columns(values, expected, tolerances), values, expected):
            return footer
    for row, (_, label) in sorted(labels.items()):
        if _TOTAL_LABEL.fullmatch(label):
            return Footer(
                int(tail.line_numbers[row]),
                f"the row is labeled {label!r}, but does not equal the sums of the rows above it. "
                "If it is a totals row, remove it. If it is data, change the label.",
            )
    return None


class _Summary:
    """The statistics of the finite numbers in each column of some blocks."""

    def __init__(self, blocks: Iterable[np.ndarray]) -> None:
        statistics = []
        for block in blocks:
            is_finite = np.isfinite(block)
            with np.errstate(over="ignore"):
                statistics.append([
                    block.sum(0, where=is_finite),
                    is_finite.sum(0),
                    (is_finite & (block != 0)).sum(0),
                    block.min(0, where=is_finite, initial=np.inf),
                    block.max(0, where=is_finite, initial=-np.inf),
                ])  # fmt: skip
        sums, counts, addend_counts, minima, maxima = np.array(statistics).swapaxes(0, 1)
        self.sums = sums.sum(0)
        self.counts = counts.sum(0)
        self.addend_counts = addend_counts.sum(0)
        self._minima = np.where(self.counts, minima.min(0), np.nan)
        self._maxima = np.where(self.counts, maxima.max(0), np.nan)

    def find_outliers(self, row: np.ndarray) -> np.ndarray:
        """Returns whether each value is outside its column's range, by half of that range."""
        margins = (self._maxima - self._minima) / 2
        return (row < self._minima - margins) | (row > self._maxima + margins)

    def compute_tolerances(self, cells: list[str]) -> np.ndarray:
        """Returns the error of each sum if the addends were rounded to the digits of `cells`."""
        resolutions = _get_resolutions(cells)
        rounding_errors = np.where(resolutions < 1, np.sqrt(self.counts) + 0.5, 0.5) * resolutions
        return np.maximum(rounding_errors, 1e-6 * np.abs(self.sums))  # They may be float32.


def _may_be_sums(data: np.ndarray, row: np.ndarray) -> bool:
    """A fast, necessary condition for `row` to be the sums of `data`."""
    with np.errstate(all="ignore"):
        sums = data.sum(0)
        if (np.isnan(sums) != np.isnan(row)).any():
            sums = data.sum(0, where=np.isfinite(data))
        return _is_majority(np.abs(row - sums) < _MAX_RELATIVE_ERROR * np.abs(row), row, sums)


def _match_columns(row: np.ndarray, expected: np.ndarray, tolerances: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.abs(row - expected) < np.minimum(tolerances, _MAX_RELATIVE_ERROR * np.abs(row))


def _is_majority(is_match: np.ndarray, row: np.ndarray, expected: np.ndarray) -> bool:
    """Returns whether most numeric cells of `row` match, apart from those that should be 0."""
    if not (match_count := np.count_nonzero(is_match)):
        return False
    return bool(2 * match_count > np.count_nonzero(np.isfinite(row) & (expected != 0)))


def _get_resolutions(cells: list[str]) -> np.ndarray:
    """Returns the value of the last digit of each number, such as 0.01 for '1.25'."""
    matches = (re.search(r"(?i)(?:[.,](\d*))?(?:e([-+]?\d{1,3}))?$", cell) for cell in cells)
    exponents = [int(match[2] or 0) - len(match[1] or "") if match else 0 for match in matches]
    return 10.0 ** np.clip(exponents, -300, 300)
