"""Runs a Python function as a single Keras layer call."""

from collections.abc import Callable, Iterable

import keras


class CallScope(keras.Layer):
    """The outermost layer of all Keras calls that a function makes.

    Keras then passes `training` to every layer. `losses` contains each regularization loss once,
    however often a layer is called or shared.

    Args:
        layers: The layers whose losses are collected.
    """

    def __init__(self, layers: Iterable[keras.Layer] = ()) -> None:
        super().__init__(name="model", dtype="float32")
        self.layers = list(layers)
        self.built = True

    def call(self, body: Callable[[], None], training: bool) -> tuple[()]:
        """Calls `body`. Keras reads `training` from the arguments."""
        body()
        return ()

    def run_function[T](self, function: Callable[[], T], training: bool) -> T:
        """Returns the result of `function`, or raises its exception unchanged."""
        results, errors = [], []

        def capture_result() -> None:
            try:
                results.append(function())
            except Exception as error:  # Keras would rewrite it as an error of this layer.
                errors.append(error)

        self(body=capture_result, training=training)
        if errors:
            raise errors[0]
        return results[0]
