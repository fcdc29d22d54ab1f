import keras
import pytest
import tensorflow as tf

from t2r.models import MAMLModel
from t2r.models.core import tracking
from tests.fixtures.models import LinearModel, RmseMetricModel


def test_find_variables_uses_first_path_of_shared_variable():
    variable = tf.Variable(1.0)
    assert list(tracking.find_variables({"a": [variable], "b": variable}, "root")) == ["root/a/0"]


def test_find_variables_terminates_on_reference_cycle():
    container = {"weight": tf.Variable(1.0)}
    container["parent"] = container
    assert list(tracking.find_variables(container)) == ["weight"]


def test_find_variables_includes_weight_without_attribute():
    layer = keras.Layer()
    layer.add_weight(shape=(1,))
    assert list(tracking.find_variables(layer)) == ["variable_0"]


def test_find_instances_adds_no_prefix_for_wrapped_model():
    model = LinearModel()
    assert tracking.find_instances(MAMLModel(model), keras.layers.Dense) == {"net": model.net}


def test_find_state_variables_excludes_metric_variables():
    model = RmseMetricModel()
    model.net.build((None, 3))
    assert "rmse/total" in tracking.find_variables(model)
    assert list(tracking.find_state_variables(model)) == ["net/kernel", "net/bias"]


def test_set_value_raises_type_error_for_tuple_item():
    (tracked_object,) = tracking.find_tracked_objects((tf.Variable(1.0),))
    with pytest.raises(TypeError):
        tracked_object.set_value(2.0)
