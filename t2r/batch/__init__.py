"""Jobs over entire datasets, in this process or on Apache Beam (`t2r.batch.beam`)."""

from t2r.batch.row_jobs import predict, transform

__all__ = ["predict", "transform"]
