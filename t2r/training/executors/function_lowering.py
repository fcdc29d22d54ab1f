"""Lowers a traced TensorFlow function to a pure StableHLO module.

TensorFlow documents `experimental_get_compiler_ir` as a debugging aid. This is its only use.
"""

import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from t2r.jax_runtime.programs import LoweredFunction, ShapeDtype

type ConcreteFunction = tf.types.experimental.ConcreteFunction

_DYNAMIC_TYPE = re.compile(r"tensor<[\dx]*\?")
_SYMBOL = re.compile(r'@("[^"]+"|[\w.$-]+)')
_ARGUMENT = re.compile(r"%arg\d+: ")


class CompilerError(Exception):
    """XLA cannot compile a function with static shapes."""


def lower_function(function: ConcreteFunction, returns_variables: bool) -> LoweredFunction:
    """Returns `function` with its variables as leading arguments, and its other captures embedded.

    Args:
        function: Takes and returns flat tensors with static shapes.
        returns_variables: Whether the results start with the final values of the variables.

    Raises:
        CompilerError: An op has no XLA kernel, or a shape depends on values.
    """
    variables = get_variables(function)
    output_variables = variables if returns_variables else []
    captures = list(function.captured_inputs)
    constants = {id(tensor): tensor.numpy() for tensor in captures if tensor.dtype != tf.resource}
    inputs = [*variables, *tf.nest.flatten(function.structured_input_signature)]

    def call_with_state(*arguments: tf.Tensor) -> list[tf.Tensor]:
        for variable, value in zip(variables, arguments, strict=False):
            variable.assign(value)
        tensors = {key: tf.constant(value) for key, value in constants.items()}
        function.set_external_captures([tensors.get(id(tensor), tensor) for tensor in captures])
        try:
            results = function(*arguments[len(variables) :])
        finally:
            function.set_external_captures(captures)
        return [variable.read_value() for variable in output_variables] + tf.nest.flatten(results)

    pure_function = tf.function(call_with_state, autograph=False, jit_compile=True)
    input_specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs]
    try:
        module = pure_function.experimental_get_compiler_ir(*input_specs)("stablehlo")
    except (ValueError, tf.errors.OpError) as error:
        raise CompilerError(getattr(error, "message", str(error))) from error
    # An argument is missing from the signature if XLA needed its value as a constant.
    main_signature = module.partition("func.func @main")[2].partition("\n")[0]
    argument_count = len(_ARGUMENT.findall(main_signature))
    if _DYNAMIC_TYPE.search(module) or argument_count != len(inputs) + len(variables):
        raise CompilerError("A shape depends on the values of a tensor.")
    outputs = output_variables + tf.nest.flatten(function.structured_outputs)
    return LoweredFunction(_normalize_names(module), _get_types(inputs), _get_types(outputs))


def get_variables(function: ConcreteFunction) -> list[tf.Variable]:
    """Returns the variables that `function` uses, in an order that is the same in every process."""
    variables = {id(variable.handle): variable for variable in function.variables}
    return [variables[key] for key in map(id, function.captured_inputs) if key in variables]


def _normalize_names(module: str) -> str:
    """Renumbers functions, since TensorFlow's per-process numbers would change the cache key."""
    names = re.findall(r"func\.func private @(\S+?)\(", module)
    replacements = {name: f"function_{index}" for index, name in enumerate(names)}
    return _SYMBOL.sub(lambda match: "@" + replacements.get(match[1], match[1]), module)


def _get_types(tensors: Sequence[tf.Tensor | tf.TensorSpec]) -> tuple[ShapeDtype, ...]:
    return tuple(
        ShapeDtype(tuple(tensor.shape), np.dtype(tensor.dtype.as_numpy_dtype)) for tensor in tensors
    )
