import tensorflow as tf
from hypothesis import given

from t2r import specs
from tests.specs.strategies import SPEC_STRUCTURES


@given(SPEC_STRUCTURES)
def test_replace_dtype_changes_only_dtype_of_copy(structure):
    input_specs = specs.flatten_spec_structure(structure)
    original_fields = {key: spec.to_dict() for key, spec in input_specs.items()}
    output_specs = specs.replace_dtype(input_specs, tf.float32, tf.float16)
    assert {key: spec.to_dict() for key, spec in input_specs.items()} == original_fields
    assert list(output_specs) == list(input_specs)
    for key, fields in original_fields.items():
        dtype = "float16" if fields["dtype"] == "float32" else fields["dtype"]
        assert output_specs[key].to_dict() == fields | {"dtype": dtype}
