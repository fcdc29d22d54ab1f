"""The base model and the graph helper that several MAML tests share."""

import tensorflow as tf

from tests.fixtures.models import LinearModel, create_mlp


class GainModel(LinearModel):
    """Scales its output by a tf.Variable."""

    def __init__(self):
        super().__init__(create_mlp())
        self.gain = tf.Variable(1.5)

    def inference_network_fn(self, features, labels, mode):
        return {"y": self.net(features.x) * self.gain}


def call_in_graph(function, *arguments):
    return tf.function(lambda: function(*arguments), autograph=False)()
