"""Reads the Zarr layout of Diffusion Policy and UMI."""

from t2r.episodes.zarr_store.reader import ZarrReader

__all__ = ["ZarrReader"]
