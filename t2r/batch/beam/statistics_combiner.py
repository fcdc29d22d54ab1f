"""The combiner of `ComputeStatistics`. Unlike the other transforms, it imports TensorFlow."""

from collections.abc import Iterable, Mapping
from typing import override

import apache_beam as beam
import numpy as np

from t2r.errors import T2RError
from t2r.preprocessors.statistics import Statistics

Totals = dict[str, Statistics]


class StatisticsCombiner(beam.CombineFn):
    """Combines batches of rows into the statistics of each of `keys`, along the last axis."""

    def __init__(self, keys: list[str]) -> None:
        self._keys = keys

    @override
    def create_accumulator(self) -> Totals:
        return {}

    @override
    def add_input(self, totals: Totals, rows: list[Mapping[str, object]]) -> Totals:
        for key in self._keys:
            arrays = [
                np.array(row[key], float, ndmin=1) for row in rows if row.get(key) is not None
            ]
            matrices = [array.reshape(-1, array.shape[-1]) for array in arrays if array.size]
            if not matrices:
                continue
            total = totals.setdefault(key, Statistics(matrices[0].shape[1]))
            _require_equal_sizes(key, {len(total.mean), *(matrix.shape[1] for matrix in matrices)})
            values = np.concatenate(matrices)
            if not np.isfinite(values).all():
                raise T2RError(f"Cannot compute statistics of '{key}': some values are not finite.")
            total.add(values)
        return totals

    @override
    def merge_accumulators(self, accumulators: Iterable[Totals]) -> Totals:
        totals, *other_accumulators = accumulators
        for accumulator in other_accumulators:
            for key, statistics in accumulator.items():
                total = totals.setdefault(key, Statistics(len(statistics.mean)))
                _require_equal_sizes(key, {len(total.mean), len(statistics.mean)})
                total.merge(statistics)
        return totals

    @override
    def extract_output(self, totals: Totals) -> dict[str, object]:
        return {key: totals[key].to_json() for key in self._keys if key in totals}


def _require_equal_sizes(key: str, sizes: set[int]) -> None:
    if len(sizes) > 1:
        raise T2RError(
            f"Cannot compute statistics of '{key}': its last axis has the sizes {sorted(sizes)}."
        )
