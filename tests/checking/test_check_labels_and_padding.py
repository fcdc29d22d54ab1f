"""check_config on invalid values and on bucketed sequences."""

import numpy as np
import tensorflow as tf
from keras import layers

from t2r.checking import check_config
from t2r.data import ArrayInputGenerator, DefaultRecordInputGenerator
from t2r.models import ClassificationModel, RegressionModel
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import LinearModel, serialize_example, write_records
from tests.fixtures.sequences import (
    FEATURES,
    LABELS,
    create_bucketed_generator,
    create_sequence_model,
    create_sequences,
)


def test_check_config_names_record_with_nan(tmp_path):
    records = [
        serialize_example(x=[1.0, np.nan if index == 7 else 0.0, 2.0], y=1.0) for index in range(9)
    ]
    generator = DefaultRecordInputGenerator(write_records(tmp_path / "data", records), 3)
    assert "record 7" in check_config(LinearModel(), generator).problems[0]


def test_check_config_reports_out_of_range_class():
    model = ClassificationModel(layers.Dense(2), {"x": Spec([1])}, {"y": Spec([], tf.int64)})
    (problem,) = check_config(model, ArrayInputGenerator({"x": [[0]]}, {"y": [2]})).problems
    assert "out of range" in problem


def test_check_config_reports_loss_that_depends_on_padding():
    class UnmaskedLossModel(RegressionModel):
        def model_train_fn(self, features, labels, inference_outputs, mode):
            return tf.reduce_mean(tf.square(inference_outputs["y"] - labels.y))

    model = UnmaskedLossModel(layers.Dense(1), FEATURES, LABELS)
    generator = create_bucketed_generator(*create_sequences())
    (problem,) = check_config(model, generator, generator).problems
    assert problem.startswith("The loss depends on padding")


def test_check_config_accepts_masked_loss_and_reports_bucket_bytes():
    generator = create_bucketed_generator(*create_sequences())
    report = check_config(create_sequence_model(), generator, generator)
    assert (report.problems, report.bytes_per_step) == ([], 8 * (4 * 3 * 4 + 2 * 8))


def test_check_config_requires_buckets_for_each_tpu_dataset():
    x, y = create_sequences()
    eval_data = ArrayInputGenerator({"x": x}, {"y": y})
    report = check_config(
        create_sequence_model(), create_bucketed_generator(x, y), eval_data, "tpu", 4
    )
    assert "features/x has the dynamic shape" in report.problems[0]
