"""The predictor base class: input validation, and replacing weights while serving."""

import abc
import logging
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from t2r.predictors.inputs import InputValidator
from t2r.schema.finite import is_finite, require_finite, select_unpadded_values
from t2r.schema.manifest import Manifest

Outputs = dict[str, np.ndarray]
RunFn = Callable[[list[np.ndarray]], Outputs]


class LoadedModel:
    """A runnable model with one set of weights.

    Attributes:
        manifest: Describes the inputs and outputs.
        run: Computes all outputs from batched arrays in the order of `manifest.input_names`.
        input_validator: Converts a caller's features to those arrays.
    """

    def __init__(self, manifest: Manifest, run: RunFn) -> None:
        self.manifest = manifest
        self.run = run
        self.input_validator = InputValidator(manifest)

    def compute_outputs(
        self, arrays: list[np.ndarray], output_keys: Collection[str] | None = None
    ) -> Outputs:
        """Calls `run`, and returns the outputs in `output_keys`, or all outputs.

        Raises:
            T2RError: A returned output has a NaN or an infinity outside its padding.
        """
        outputs = self.run(arrays)
        results = outputs if output_keys is None else {key: outputs[key] for key in output_keys}
        for key, output in results.items():
            if not is_finite(output):
                require_finite(select_unpadded_values(outputs, key), f"The output '{key}'")
        return results


class AbstractPredictor(abc.ABC):
    """Maps features to outputs. All methods are thread-safe, also during `restore`.

    Attributes:
        last_error: The exception that made the latest `restore` fail, or None.
    """

    _model: LoadedModel

    def __init__(self) -> None:
        self.last_error: Exception | None = None
        self._restore_lock = threading.Lock()

    @abc.abstractmethod
    def _load_changed_model(self) -> LoadedModel | None:
        """Returns the stored model if it differs from the current model, or else None."""

    def predict(
        self, features: Mapping[str, object], output_keys: Collection[str] | None = None
    ) -> Outputs:
        """Runs the model.

        Args:
            features: Arrays or lists by key, flat or nested, with or without a batch axis.
            output_keys: The outputs to validate and return. The default is all.

        Returns:
            Arrays by key, with a batch axis if the features have one.

        Raises:
            T2RError: The features do not match the specs, a feature or an output has a NaN or an
                infinity, or an assertion of the model fails.
        """
        model = self._model
        arrays, is_batched = model.input_validator(features)
        outputs = model.compute_outputs(arrays, output_keys)
        if not is_batched:
            for key, value in outputs.items():
                outputs[key] = value[0] if value.ndim else value
        return outputs

    def restore(self, background: bool = False) -> bool:
        """Loads the newest weights at the predictor's path.

        If loading fails, the predictor keeps its weights, logs the error and sets `last_error`.

        Args:
            background: Whether to load in a thread. The call then returns False immediately.

        Returns:
            Whether the weights changed.
        """
        if background:
            if not self._restore_lock.locked():
                threading.Thread(target=self.restore).start()
            return False
        with self._restore_lock:
            try:
                new_model = self._load_changed_model()
            except Exception as error:
                if str(error) != str(self.last_error):
                    message = f"Restore failed, so step {self.global_step} remains loaded. {error}"
                    logging.getLogger("t2r").error(message)
                self.last_error = error
                return False
            self._model = new_model or self._model
            self.last_error = None
            return new_model is not None

    @property
    def manifest(self) -> Manifest:
        """The manifest of the current weights."""
        return self._model.manifest

    @property
    def global_step(self) -> int:
        """The training step of the current weights."""
        return self.manifest.step

    def get_feature_specification(self) -> dict[str, dict[str, Any]]:
        """Returns each feature's spec as keyword arguments for `ExtendedTensorSpec`."""
        return {key: spec.to_dict() for key, spec in self.manifest.features.items()}
