import copy

import keras
import numpy as np
import tensorflow as tf

from t2r.specs import ExtendedTensorSpec, TensorSpecStruct


class Projection(keras.Layer):
    def __init__(self, specs):
        super().__init__()
        self.specs = specs
        self.heads = TensorSpecStruct(first=keras.layers.Dense(specs.arm.state.shape[0]))
        self.heads["arm/second"] = keras.layers.Dense(1)

    def call(self, features):
        return self.heads.arm.second(self.heads.first(features.arm.state))


SPECS = TensorSpecStruct({"arm/state": ExtendedTensorSpec(3)})


def test_stored_struct_keeps_attribute_access():
    layer = Projection(SPECS)
    layer.history = [SPECS]
    for struct in (layer.specs, layer.history[0], layer.specs.copy(), copy.deepcopy(layer.specs)):
        assert isinstance(struct, TensorSpecStruct)
        assert struct.arm.state.shape == (3,)
        assert struct == SPECS
    tf.nest.assert_same_structure(layer.specs, SPECS)


def test_layer_tracks_sublayers_in_struct():
    layer = Projection(SPECS)
    assert layer(TensorSpecStruct({"arm/state": np.ones((2, 3))})).shape == (2, 1)
    shapes = [tuple(variable.shape) for variable in layer.trainable_variables]
    assert shapes == [(3, 3), (3,), (3, 1), (1,)]
