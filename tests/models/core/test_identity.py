"""A model rejects a checkpoint if a setting that the weights depend on has changed."""

import functools
from pathlib import Path

import keras
import pytest
import tensorflow as tf

from t2r import T2RError
from t2r.layers import FlowMatchingHead, ResidualMLP
from t2r.models import BehaviorCloningModel, BuiltModel
from t2r.models.core.checkpoints import Checkpoint
from t2r.models.core.identity import describe_model, require_compatible_settings
from t2r.preprocessors import Normalize, Tokenizer
from t2r.preprocessors.image_steps import CenterCrop, RandomBrightness, RandomCrop, Resize
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import LinearModel, create_sgd_fn

SPECS = {
    "left": Spec(4),
    "right": Spec(4),
    "image": Spec((12, 12, 3), tf.uint8),
    "task": Spec((), tf.string),
    "action": Spec(2),
}


class ScaledModel(LinearModel):
    def __init__(self, scale=1.0, **kwargs):
        super().__init__(**kwargs)
        self.scale = scale


def create_cloning_model(keys=("left", "right", "image"), dropout=0.1, noise=1, **options):
    network_cls = functools.partial(ResidualMLP, 4, 1, dropout)
    defaults = {
        "language_key": "task",
        "horizon": 2,
        "relative_to": "left[:2]",
        "image_steps": [RandomCrop(8)],
        "tokenizer": Tokenizer("words", ["up", "down"]),
        "max_tokens": 4,
        "encoder_cls": None,
        "image_encoder_cls": keras.layers.GlobalAvgPool2D,
        "head_cls": functools.partial(
            FlowMatchingHead, network_cls=network_cls, steps=1, noise=noise
        ),
    }
    return BehaviorCloningModel(SPECS, keys, **defaults | options)


def create_checkpoint(model):
    return Checkpoint(Path("ckpt-1"), 1, {}, {"settings": describe_model(BuiltModel(model).model)})


def validate_settings(checkpoint, model):
    require_compatible_settings(BuiltModel(model).model, checkpoint)


@pytest.fixture(scope="module")
def checkpoint():
    return create_checkpoint(create_cloning_model())


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        (
            {"keys": ("right", "left", "image")},
            r'specs/features: .*"left", "right".*"right", "left"',
        ),
        ({"relative_to": "left[2:]"}, r'origin: \["left", \[0, 1]] -> \["left", \[2, 3]]'),
        ({"stride": 2}, r"action/window: \[0, 1] -> \[0, 2]"),
        ({"image_steps": [Resize(8)]}, r"steps: \[\[false, \[8, 8]]] -> \[\[true, \[8, 8]]]"),
        ({"tokenizer": Tokenizer("words", ["down", "up"])}, "vocabulary"),
    ],
)
def test_changed_input_or_output_setting_is_rejected(checkpoint, options, difference):
    with pytest.raises(T2RError, match=difference):
        validate_settings(checkpoint, create_cloning_model(**options))


def test_changed_training_and_sampling_settings_are_accepted(checkpoint):
    model = create_cloning_model(
        dropout=0.3,
        noise=0.5,
        execute_steps=1,
        image_steps=[CenterCrop(8), RandomBrightness(0.1)],
        create_optimizer_fn=create_sgd_fn(),
    )
    validate_settings(checkpoint, model)
    assert describe_model(model) != checkpoint.metadata["settings"]


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"scale": 2}, "model/scale: 1 -> 2"),
        ({"net": keras.layers.Dense(1, "tanh")}, 'activation: "linear" -> "tanh"'),
        ({"preprocessor_cls": functools.partial(Normalize, method="quantile")}, "method"),
        ({"preprocessor_cls": None}, r'preprocessors: \["Normalize"] -> \[]'),
    ],
)
def test_changed_setting_of_custom_model_is_rejected(options, difference):
    checkpoint = create_checkpoint(ScaledModel(preprocessor_cls=Normalize))
    with pytest.raises(T2RError, match=difference):
        validate_settings(checkpoint, ScaledModel(**{"preprocessor_cls": Normalize} | options))


def test_changed_field_of_spec_attribute_is_rejected():
    checkpoint = create_checkpoint(ScaledModel(Spec(2, varlen_default_value=0)))
    with pytest.raises(T2RError, match="model/scale/varlen_default_value: 0 -> 1"):
        validate_settings(checkpoint, ScaledModel(Spec(2, varlen_default_value=1)))


def test_setting_in_allowed_changes_is_accepted():
    model = ScaledModel(2, allowed_changes=["model/scale"])
    validate_settings(create_checkpoint(ScaledModel()), model)
    assert describe_model(model)["model/scale"] == "2"
