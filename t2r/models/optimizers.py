"""Registers Keras's optimizers and schedules with gin, as in `@Adam` and `@CosineDecay()`."""

import types

import gin
import keras
from keras.optimizers import schedules


def _register_subclasses(module: types.ModuleType, base_class: type) -> dict[str, type]:
    return {
        name: gin.external_configurable(value, name, module.__name__)
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base_class) and value is not base_class
    }


_register_subclasses(schedules, schedules.LearningRateSchedule)
Adam = _register_subclasses(keras.optimizers, keras.Optimizer)["Adam"]
