import keras

from t2r.export.provenance import compute_source_digest
from t2r.models import BuiltModel
from tests.fixtures.models import LinearModel, create_mlp


def test_source_digest_includes_weights_with_seed_in_key():
    model = LinearModel()
    model.seed_offset = keras.Variable([0.0], trainable=False)
    built_model = BuiltModel(model)
    digest = compute_source_digest(built_model)
    model.seed_offset.assign([1.0])
    assert compute_source_digest(built_model) != digest


def test_source_digest_ignores_seed_state():
    dropout = keras.layers.Dropout(0.5)
    built_model = BuiltModel(LinearModel(create_mlp(dropout)))
    digest = compute_source_digest(built_model)
    dropout.seed_generator.next()
    assert compute_source_digest(built_model) == digest
