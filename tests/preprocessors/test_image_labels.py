"""Preprocessors keep labels consistent with their features."""

import numpy as np
import pytest
import tensorflow as tf

from t2r import T2RError
from t2r.preprocessors import ImagePreprocessor, image_steps
from t2r.specs import ExtendedTensorSpec as Spec

IMAGE_SPEC = Spec((1, 2, 1), tf.uint8)


def create_flip_preprocessor(*image_keys):
    feature_specs = dict.fromkeys(image_keys, IMAGE_SPEC)
    steps = [image_steps.RandomFlip()]
    return ImagePreprocessor(lambda _: feature_specs, lambda _: {"mask": IMAGE_SPEC}, steps=steps)


def test_mask_label_is_flipped_with_its_image():
    images = np.tile(np.uint8([[[0], [1]]]), (20, 1, 1, 1))
    preprocessor = create_flip_preprocessor("image")
    features, labels = preprocessor.preprocess({"image": images}, {"mask": images}, "train", (0, 1))
    np.testing.assert_array_equal(features.image, labels.mask)
    assert not np.array_equal(labels.mask, images)


def test_mask_label_with_ambiguous_image_is_rejected():
    with pytest.raises(T2RError, match="label 'mask'.*groups"):
        create_flip_preprocessor("left", "right")
