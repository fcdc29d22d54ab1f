"""Compares all fields of specs."""

import tensorflow as tf

from t2r.specs import flatten_specs


def assert_specs_equal(actual: object, expected: object) -> None:
    """Asserts that two specs, or two structures of specs, have the same keys and fields.

    `==` on specs compares only shape and dtype.

    Args:
        actual: The spec or nested structure under test.
        expected: The spec or nested structure that it must equal.

    Raises:
        AssertionError: The specs differ. The message lists every difference.
    """
    actual_specs, expected_specs = (
        flatten_specs({"spec": specs} if isinstance(specs, tf.TensorSpec) else specs).to_dict()
        for specs in (actual, expected)
    )
    differences = [
        f"{key}: expected {spec}, got no spec"
        for key, spec in expected_specs.items()
        if key not in actual_specs
    ]
    for key, spec in actual_specs.items():
        if key not in expected_specs:
            differences.append(f"{key}: expected no spec, got {spec}")
            continue
        for field, expected_value in expected_specs[key].to_dict().items():
            value = spec.to_dict().get(field)
            # Comparing the reprs makes two NaN padding values equal.
            if value != expected_value and repr(value) != repr(expected_value):
                differences.append(f"{key}: expected {field}={expected_value!r}, got {value!r}")
    if differences:
        raise AssertionError("\n  ".join(["The specs differ:", *differences]))
