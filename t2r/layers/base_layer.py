"""Registration, serialization and construction of the layers in this package."""

from collections.abc import Sequence
from typing import override

import gin
import keras

from t2r.keras_internals import list_layers

type Shape = Sequence[int | None]


def register_layer[T: type](layer_class: T) -> T:
    """Registers a layer class with gin and with Keras serialization."""
    return gin.register(keras.saving.register_keras_serializable("t2r")(layer_class))


class BaseLayer(keras.layers.Layer):
    """A layer whose `get_config` includes the constructor arguments that it has recorded."""

    _config_items: tuple[tuple[str, object], ...] = ()

    def _record_config(self, **arguments: object) -> None:
        self._config_items += tuple(arguments.items())

    def _propagate_trainable(self) -> None:
        """Freezes the sublayers if `trainable` is false, which the Keras constructor does not."""
        if not self.trainable:
            for sublayer in list_layers(self)[1:]:
                sublayer.trainable = False

    def _propagate_arguments(self) -> None:
        """Applies `trainable` and `dtype` to the sublayers. Call it at the end of `__init__`."""
        self._propagate_trainable()
        self._propagate_dtype(self)

    def _propagate_dtype(self, layer: keras.Layer) -> None:
        """Assigns this layer's policy object to the unbuilt `layer` and to all its sublayers."""
        for sublayer in list_layers(layer):
            sublayer.dtype_policy = self.dtype_policy

    @override
    def get_config(self) -> dict[str, object]:
        return super().get_config() | dict(self._config_items)
