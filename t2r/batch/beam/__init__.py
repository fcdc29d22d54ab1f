"""Runs the batch jobs on Apache Beam, and provides transforms for pipelines. Needs `t2r[beam]`."""

from t2r.errors import import_extra

import_extra("apache_beam", "beam", "Running on Beam")

from t2r.batch.beam.runner import BeamRunner  # noqa: E402
from t2r.batch.beam.transforms import (  # noqa: E402
    ComputeStatistics,
    ConvertEpisodes,
    Predict,
    ReadRows,
    Transform,
)

__all__ = ["BeamRunner", "ComputeStatistics", "ConvertEpisodes", "Predict", "ReadRows", "Transform"]
