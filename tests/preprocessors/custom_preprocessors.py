"""Preprocessors as a user would write them, for the feature `x` of LinearModel."""

import tensorflow as tf

from t2r.preprocessors import NoOpPreprocessor, SpecTransformationPreprocessor


class FromMillimeters(SpecTransformationPreprocessor):
    def _transform_in_feature_specification(self, specs):
        return self.update_spec(specs, "x", dtype=tf.int32, name="millimeters")

    def _preprocess_fn(self, features, labels, mode):
        features.x = tf.cast(features.x, tf.float32) / 1000
        return features, labels


class AddNoise(NoOpPreprocessor):
    def _preprocess_fn(self, features, labels, mode):
        features.x += tf.random.stateless_normal(tf.shape(features.x), self.next_seed())
        return features, labels


class DivideByMaximum(SpecTransformationPreprocessor):
    statistics_paths = ("features/x",)

    def _preprocess_fn(self, features, labels, mode):
        features.x /= self.get_statistics("features/x").max.astype("float32")
        return features, labels


class CallPython(NoOpPreprocessor):
    runs_python = True
