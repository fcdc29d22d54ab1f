"""Writes the SavedModel of an export. It is the only export stage that runs the user's model."""

import contextlib
import dataclasses
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from t2r.data import AbstractInputGenerator
from t2r.errors import T2RError
from t2r.export.litert_conversion import LiteRTSource, trace_litert_function
from t2r.export.preprocessing_graph import PREPROCESS_SIGNATURE, trace_preprocess_signature
from t2r.export.serving_graph import RECORD_SIGNATURE, TENSOR_SIGNATURE, ServingGraph
from t2r.export.verification import ReferenceBatch
from t2r.graphs.inspection import get_op_types, has_stateful_random_ops
from t2r.models import BuiltModel
from t2r.models.core.tracking import get_tf_variable
from t2r.modes import SAMPLING_SEED, ModeKeys
from t2r.predictors.inputs import InputValidator
from t2r.preprocessors import NoOpPreprocessor
from t2r.records.encoder import RecordEncoder

_REFERENCE_EXAMPLE_COUNT = 5
_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_RESOURCE_TYPES = (tf.saved_model.experimental.TrackableResource, tf.Variable)


@dataclasses.dataclass(frozen=True)
class PendingExport:
    """A SavedModel that is not yet verified, converted or published.

    Attributes:
        directory: Its temporary directory.
        reference: The outputs that it must reproduce.
        litert_source: Its signature to convert to LiteRT.
    """

    directory: Path
    reference: ReferenceBatch
    litert_source: LiteRTSource


class SavedModelWriter:
    """Writes SavedModels of one model as its weights change, and serializes the graph only once.

    Args:
        built_model: The model.
        generator: The training data, whose first examples are used for verification.

    Raises:
        T2RError: The model or its preprocessor calls Python at run time.
    """

    def __init__(self, built_model: BuiltModel, generator: AbstractInputGenerator) -> None:
        for step in built_model.preprocessor.get_steps():
            if not step.is_exportable:
                raise T2RError(
                    f"{type(step).__name__} cannot be exported. Rewrite it with TensorFlow ops, or "
                    "predict with a CheckpointPredictor."
                )
        self._graph = graph = ServingGraph(built_model)
        op_types = get_op_types(graph.tensor_function)
        if op_types & _PYTHON_OPS:
            raise T2RError("A call of tf.numpy_function or tf.py_function cannot be exported.")
        self._is_random = has_stateful_random_ops(op_types)

        raw_preprocessor = NoOpPreprocessor(lambda _: graph.feature_specs)
        features, _ = next(generator.read_one_pass(raw_preprocessor, ModeKeys.TRAIN))
        self._examples = {key: features[key].numpy()[:_REFERENCE_EXAMPLE_COUNT] for key in features}
        seeds = np.arange(len(next(iter(self._examples.values()))))
        validate_inputs = InputValidator(graph.manifest, allow_non_finite=True)
        self._inputs, _ = validate_inputs(self._examples | {SAMPLING_SEED: seeds})

        self._root = tf.Module()
        # Tracking Keras objects would save their Python state, and corrupt the LiteRT model.
        self._root.weights = list(map(get_tf_variable, built_model.variables.values()))
        self._template_directory = tempfile.TemporaryDirectory()
        self._records: list[bytes] = []

    def write_export(self, directory: Path, step: int) -> PendingExport:
        """Writes the current weights, or their averages if any, to the new `directory`."""
        template_directory = Path(self._template_directory.name)
        if not any(template_directory.iterdir()):
            self._save_template(template_directory)
        shutil.copytree(template_directory, directory)
        with self._graph.built_model.averaged():
            tf.train.Checkpoint(self._root).write(str(directory / "variables/variables"))
            outputs = self._graph.run_batch(self._inputs)
            tensors = self._record_function(tf.constant(self._records)) if self._records else {}
        self._graph.create_manifest(step).write(directory)
        record_outputs = {key: tensor.numpy() for key, tensor in tensors.items()}
        reference = ReferenceBatch(
            self._inputs, outputs, self._records, record_outputs, self._is_random
        )
        return PendingExport(directory, reference, self._litert_source)

    def _save_template(self, directory: Path) -> None:
        """Saves the files that do not depend on the weights."""
        graph = self._graph
        signatures = {TENSOR_SIGNATURE: graph.tensor_function}
        signatures[PREPROCESS_SIGNATURE] = trace_preprocess_signature(graph)
        self._litert_source, litert_function = trace_litert_function(graph)
        signatures[self._litert_source.signature] = litert_function
        with contextlib.suppress(T2RError):  # Some specs have no record encoding.
            signatures[RECORD_SIGNATURE] = self._record_function = graph.trace_record_function()
            encoder = RecordEncoder(graph.feature_specs)
            self._records = [
                encoder.encode(dict(zip(self._examples, row, strict=True)))
                for row in zip(*self._examples.values(), strict=True)
            ]
        # Lookup tables and variables that are direct attributes must be tracked to be saved.
        self._root.resources = [
            value
            for owner in (graph.built_model.model, *graph.preprocessor.get_steps())
            for value in vars(owner).values()
            if isinstance(value, _RESOURCE_TYPES)
        ]
        tf.saved_model.save(self._root, str(directory), signatures)
        shutil.rmtree(directory / "variables")
        (directory / "fingerprint.pb").unlink(missing_ok=True)  # It hashes the current weights.
