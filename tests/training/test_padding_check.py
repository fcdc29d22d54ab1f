import keras
import pytest
from keras import layers, ops

from t2r import T2RError
from t2r.data import ArrayInputGenerator
from t2r.models import BuiltModel, RegressionModel
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training.padding_check import require_padding_invariance
from tests.fixtures.models import LinearModel
from tests.training.helpers import run_training

UNMASKED_POOLING_FNS = {
    "group_norm": lambda x: layers.GlobalAvgPool1D()(layers.GroupNormalization(1)(x)),
    "std": lambda x: ops.std(x, axis=1),
    "last_step": lambda x: x[..., -1, :],
    "softmax": lambda x: ops.sum(x * ops.softmax(x, axis=1), axis=1),
}


def create_pooling_model(pool_fn):
    frames = keras.Input((None, 2))
    network = keras.Model(frames, layers.Dense(1, kernel_initializer="ones")(pool_fn(frames)))
    return RegressionModel(network, {"x": Spec(2, is_sequence=True)}, {"y": Spec(1)})


def create_sequence_generator(batch_size=2):
    return ArrayInputGenerator({"x": [[[1, 2]], [[3, 4], [5, 6]]]}, {"y": [[0], [1]]}, batch_size)


@pytest.mark.parametrize("name", UNMASKED_POOLING_FNS)
def test_padding_check_rejects_unmasked_pooling(name, tmp_path):
    model = create_pooling_model(UNMASKED_POOLING_FNS[name])
    with pytest.raises(T2RError, match="The loss depends on padding"):
        run_training(tmp_path, 1, model, create_sequence_generator())


def test_padding_check_accepts_masked_pooling():
    built_model = BuiltModel(create_pooling_model(layers.GlobalAvgPool1D()))
    require_padding_invariance(built_model, create_sequence_generator())


def test_padding_check_skips_batches_without_padding():
    built_model = BuiltModel(create_pooling_model(UNMASKED_POOLING_FNS["std"]))
    require_padding_invariance(built_model, create_sequence_generator(batch_size=1))


def test_padding_check_supports_model_without_labels():
    class UnlabeledModel(LinearModel):
        def get_feature_specification(self, mode):
            return {"x": Spec(2, is_sequence=True)}

        def get_label_specification(self, mode):
            return {}

        def model_train_fn(self, features, labels, inference_outputs, mode):
            return inference_outputs["y"][:, 0, 0]

    require_padding_invariance(BuiltModel(UnlabeledModel()), create_sequence_generator())
