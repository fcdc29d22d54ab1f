import pytest

from t2r import ModeKeys
from t2r.preprocessors import MetaPreprocessor, NoOpPreprocessor, TPUPreprocessorWrapper
from tests.fixtures.models import LinearModel
from tests.preprocessors.custom_preprocessors import CallPython, DivideByMaximum


def create_nested_preprocessor(*step_classes):
    chain = LinearModel(preprocessor_cls=step_classes).preprocessor
    return TPUPreprocessorWrapper(MetaPreprocessor(chain, 2, 3))


def test_get_steps_flattens_wrappers_and_chains():
    steps = create_nested_preprocessor(CallPython, DivideByMaximum).get_steps()
    assert list(map(type, steps)) == [CallPython, DivideByMaximum]


@pytest.mark.parametrize(("step_class", "expected"), [(CallPython, True), (DivideByMaximum, False)])
def test_runs_python_if_any_step_does(step_class, expected):
    preprocessor = create_nested_preprocessor(NoOpPreprocessor, step_class)
    assert preprocessor.runs_python is expected
    assert preprocessor.is_exportable is not expected


def test_rescaled_paths_include_nested_steps():
    assert create_nested_preprocessor(CallPython, DivideByMaximum).rescaled_paths == ["features/x"]


def test_adapt_to_input_layout_adds_task_axis_through_wrapper():
    preprocessor = create_nested_preprocessor(CallPython).adapt_to_input_layout(
        LinearModel().preprocessor
    )
    specs = preprocessor.get_in_feature_specification(ModeKeys.TRAIN)
    assert specs["condition/features/x"].shape == [2, 3]
    assert specs["inference/features/x"].shape == [3, 3]
