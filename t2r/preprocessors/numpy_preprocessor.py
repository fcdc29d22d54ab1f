"""Preprocessing with a Python function."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from dataclasses import InitVar, dataclass
from typing import override

import gin
import numpy as np
import tensorflow as tf

from t2r.errors import T2RError, raise_problems
from t2r.graphs.callbacks import reraise_callback_errors, track_graph_callback
from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import AbstractPreprocessor, Batch, Labels
from t2r.processes import WorkerPool
from t2r.schema.arrays import convert_to_array
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct, flatten_specs
from t2r.specs.arrays import create_default_auxiliary_arrays
from t2r.specs.transforms import add_auxiliary_specs, get_overlap_specs
from t2r.specs.validation import find_mismatches

ExampleFn = Callable[..., Mapping[str, object]]


@gin.configurable
@dataclass(eq=False, repr=False)
class NumpyPreprocessor(AbstractPreprocessor):
    """Applies a Python function to each example. A model that uses it cannot be exported.

    Args:
        model_feature_specification_fn: Takes a mode and returns the model's feature specs.
        model_label_specification_fn: Takes a mode and returns the model's label specs.
        function: Takes a flat dict of one example's features and labels, and returns such a dict.
            If it has the parameter `mode` or `rng`, it receives the mode or a seeded
            `np.random.Generator`.
        in_feature_spec: The specs of the features that `function` takes. The default is the
            model's feature specs.
        in_label_spec: The specs of the labels that `function` takes. The default is the model's
            label specs.
        workers: The number of worker processes. With 0, `function` runs in this process.
    """

    function: InitVar[ExampleFn] = gin.REQUIRED
    in_feature_spec: object = None
    in_label_spec: object = None
    workers: InitVar[int] = 0

    runs_python = True
    _accepts_ragged = False

    def __post_init__(self, function: ExampleFn, workers: int) -> None:
        self._name = getattr(function, "__name__", repr(function))
        self._map_examples = _create_batch_function(function)
        self._pool = WorkerPool(workers) if workers else None

    @override
    def get_in_feature_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        return flatten_specs(self.in_feature_spec or self.get_out_feature_specification(mode))

    @override
    def get_in_label_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        return flatten_specs(self.in_label_spec or self.get_out_label_specification(mode))

    @override
    def _preprocess_fn(self, features: TensorSpecStruct, labels: Labels, mode: ModeKeys) -> Batch:
        inputs = _merge_features_and_labels(features, labels or {})
        feature_specs = add_auxiliary_specs(self.get_out_feature_specification(mode))
        declared_label_specs = {} if labels is None else self.get_out_label_specification(mode)
        label_specs = add_auxiliary_specs(declared_label_specs)
        specs = _merge_features_and_labels(feature_specs, label_specs)
        batch_size = next(iter(inputs.values())).shape[0]

        def transform_arrays(seed: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
            with track_graph_callback():
                arguments = dict(zip(inputs, arrays, strict=True)), mode, seed.view(np.uint64)
                if self._pool:
                    examples = self._pool.call(self._map_examples, *arguments)
                else:
                    examples = self._map_examples(*arguments)
                return self._stack_examples(examples, specs)

        with reraise_callback_errors():
            dtypes = [spec.dtype for spec in specs.values()]
            tensors = tf.numpy_function(
                transform_arrays, [self.next_seed(), *inputs.values()], dtypes
            )
        outputs = {
            key: tf.ensure_shape(tensor, [batch_size, *spec.example_shape])
            for (key, spec), tensor in zip(specs.items(), tf.nest.flatten(tensors), strict=True)
        }
        out_features = TensorSpecStruct({key: outputs[key] for key in feature_specs})
        if labels is None:
            return out_features, None
        overlap_keys = get_overlap_specs(declared_label_specs).keys() & labels
        out_labels = TensorSpecStruct({key: outputs[key] for key in label_specs})
        return out_features, out_labels | {key: labels[key] for key in overlap_keys}

    def _stack_examples(
        self, results: list[object], specs: dict[str, ExtendedTensorSpec]
    ) -> list[np.ndarray]:
        """Validates the results of the function, and returns one batched array for each spec."""
        for result in results:
            if not isinstance(result, dict):
                raise T2RError(f"{self._name} must return a dict, got {type(result).__name__}.")
        examples = [TensorSpecStruct(result) for result in results]
        arrays: dict[str, np.ndarray] = {}
        for key, spec in specs.items():
            if all(key in example for example in examples):
                values = [example[key] for example in examples]
                arrays[key] = convert_to_array(values, spec.dtype, f"'{key}' from {self._name}")
        for key, spec in specs.items():
            if key in arrays and arrays[key].ndim - 1 == spec.example_shape.rank:
                arrays = create_default_auxiliary_arrays(key, spec, arrays[key].shape) | arrays
        specs = {key: spec.from_spec(spec, is_optional=False) for key, spec in specs.items()}
        raise_problems(
            f"The result of {self._name} does not match the out-specs",
            find_mismatches(specs, arrays, ignore_batch=True),
        )
        return [np.asarray(arrays[key], spec.dtype.as_numpy_dtype) for key, spec in specs.items()]


def _create_batch_function(function: ExampleFn) -> Callable[..., list[object]]:
    """Returns a closure, which is pickled by value, so that a worker need not import TensorFlow."""
    option_names = inspect.signature(function).parameters.keys() & {"mode", "rng"}
    source_path = getattr(inspect.getmodule(function), "__file__", "<unknown>")

    def map_examples(
        batch: dict[str, np.ndarray], mode: ModeKeys, seed: np.ndarray
    ) -> list[object]:
        available_options = {"mode": mode, "rng": np.random.default_rng(seed)}
        options = {name: available_options[name] for name in option_names}
        # The arrays share memory with TensorFlow, and the function may modify its arguments.
        rows = zip(*(array.copy() for array in batch.values()), strict=True)
        try:
            return [function(dict(zip(batch, row, strict=True)), **options) for row in rows]
        except Exception as error:
            locations = []
            for frame in traceback.extract_tb(error.__traceback__)[1:]:
                # A function that is pickled by value loses its file name.
                path = source_path if frame.filename.startswith("<") else frame.filename
                locations.append((path, frame.lineno or 0, frame.name, None))
            error.add_note("".join(traceback.format_list(locations)).rstrip())
            raise

    return map_examples


def _merge_features_and_labels[T](features: dict[str, T], labels: dict[str, T]) -> dict[str, T]:
    if shared_keys := features.keys() & labels.keys():
        raise T2RError(
            f"'{min(shared_keys)}' is both a feature key and a label key, but NumpyPreprocessor "
            "merges features and labels into one dict. Rename one of them."
        )
    return {**features, **labels}
