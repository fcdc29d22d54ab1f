"""Writes exports: self-contained models for a robot or a server.

An export passes through these modules in order:

1. `serving_graph` traces preprocessing, the network and postprocessing as one function.
2. `saved_model_writer` saves that function, and records its outputs for a few examples.
3. `verification` reloads the SavedModel and compares its outputs, in the `worker` process.
4. `litert_conversion` adds the LiteRT model, in the same process.
5. `publishing` renames the directory atomically, and removes old exports.

`exporter` runs these stages, during training or on demand.
"""

from t2r.export.exporter import Exporter, export_model

__all__ = ["Exporter", "export_model"]
