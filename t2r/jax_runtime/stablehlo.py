"""Calls a LoweredFunction from JAX. All use of JAX's MLIR interface is in this module."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir
from jax.sharding import Mesh, PartitionSpec

from t2r.jax_runtime.philox import generate_bits
from t2r.jax_runtime.programs import ROW_MAP_TARGET, LoweredFunction, RowMap, ShapeDtype

type Arrays = Sequence[jax.Array]


def call_lowered(
    function: LoweredFunction, arguments: Arrays, mesh: Mesh | None = None
) -> list[jax.Array]:
    """Calls `function` inside `jax.jit`, which must be traced with 64-bit types enabled.

    Args:
        function: The function to call.
        arguments: One array for each of `function.inputs`.
        mesh: The one-axis mesh that the caller shards over, or None for one device.
    """
    return _primitive.bind(*arguments, function=function, mesh=mesh)


def _lower_call(
    context: mlir.LoweringRuleContext,
    *operands: ir.Value,
    function: LoweredFunction,
    mesh: Mesh | None,
) -> Sequence[ir.Value]:
    """Rewrites the ops that XLA cannot partition, and merges the module into the JAX program."""
    module = ir.Module.parse(function.module)
    target = context.module_context
    for operation in _find_operations(module, "set_dimension_size", "copy"):
        _replace_results(operation, operation.operands[:1])  # They have no sharding rule.
    for operation in _find_operations(module, "get_dimension_size"):
        size = operation.operands[0].type.shape[_get_integer_attribute(operation, "dimension")]
        with ir.InsertionPoint(operation):
            _replace_results(operation, [mlir.ir_constant(np.int32(size))])
    for operation in _find_operations(module, "rng"):
        with ir.InsertionPoint(operation):  # Its result is unused, but XLA would keep its effect.
            axes = ir.DenseI64ArrayAttr.get([])
            lower_bound = operation.operands[0]
            constant = stablehlo.broadcast_in_dim(operation.result.type, lower_bound, axes)
        _replace_results(operation, [constant])
    for operation in _find_operations(module, "rng_bit_generator"):
        if mesh and "PHILOX" in str(operation.attributes["rng_algorithm"]):
            _replace_bit_generator(context, operation)
    for operation in _find_operations(module, "custom_call"):
        if ir.StringAttr(operation.attributes["call_target_name"]).value == ROW_MAP_TARGET:
            index = int(ir.StringAttr(operation.attributes["backend_config"]).value)
            _replace_row_map(context, operation, function.row_maps[index], mesh)
    name = mlir.merge_mlir_modules(target.module, "step", module, target.symbol_table)
    signature = cast(func.FuncOp, target.symbol_table[name]).type
    operands += operands[: len(signature.inputs) - len(operands)]
    call = func.CallOp(signature.results, ir.FlatSymbolRefAttr.get(name), operands)
    return call.results[: len(function.outputs)]


def _find_operations(module: ir.Module, *names: str) -> list[ir.Operation]:
    operations = []

    def collect_operation(operation: ir.Operation) -> ir.WalkResult:
        if operation.name.partition(".")[2] in names:
            operations.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect_operation)
    return operations


def _get_integer_attribute(operation: ir.Operation, name: str) -> int:
    return ir.IntegerAttr(operation.attributes[name]).value


def _replace_results(operation: ir.Operation, values: Sequence[ir.Value]) -> None:
    for result, replacement in zip(operation.results, values, strict=True):
        result.replace_all_uses_with(replacement)
    operation.erase()


def _replace_bit_generator(context: mlir.LoweringRuleContext, operation: ir.Operation) -> None:
    bits_type = operation.results[1].type
    dtype = np.dtype(f"uint{bits_type.element_type.width}")
    generate_fn = functools.partial(generate_bits, shape=tuple(bits_type.shape), dtype=dtype)
    state = ShapeDtype((3,), np.dtype("uint64"))
    _replace_results(operation, _emit_function(context, operation, generate_fn, [state]))


def _replace_row_map(
    context: mlir.LoweringRuleContext, operation: ir.Operation, row_map: RowMap, mesh: Mesh | None
) -> None:
    specs = [
        spec._replace(shape=tuple(operand.type.shape))
        for spec, operand in zip(row_map.function.inputs, operation.operands, strict=True)
    ]
    results = _emit_function(context, operation, functools.partial(_map_rows, row_map, mesh), specs)
    for use in list(operation.result.uses):  # TensorFlow's custom call returns a tuple.
        element = use.owner.operation
        _replace_results(element, [results[_get_integer_attribute(element, "index")]])
    operation.erase()


def _emit_function(
    context: mlir.LoweringRuleContext,
    operation: ir.Operation,
    function: Callable[..., Arrays],
    specs: Sequence[ShapeDtype],
) -> Sequence[ir.Value]:
    """Inserts a call of `function` before `operation`, with the same operands."""
    inputs = [jax.core.ShapedArray(*spec) for spec in specs]
    outputs = jax.make_jaxpr(function)(*inputs).out_avals
    with ir.InsertionPoint(operation):
        nested_context = context.replace(primitive=None, avals_in=inputs, avals_out=outputs)
        return mlir.lower_fun(function, multiple_results=True)(nested_context, *operation.operands)


def _map_rows(row_map: RowMap, mesh: Mesh | None, *arguments: jax.Array) -> list[jax.Array]:
    """Runs `row_map`, with each device looping over the rows of its shard."""
    shared_arguments = arguments[: row_map.shared_count]
    rows = arguments[row_map.shared_count :]

    def map_local_rows(shared_arguments: Arrays, rows: Arrays) -> list[jax.Array]:
        def apply_to_row(row: Arrays) -> list[jax.Array]:
            return call_lowered(row_map.function, [*shared_arguments, *row])

        def accumulate_row(sums: list[jax.Array], row: Arrays) -> tuple[object, None]:
            return jax.tree.map(jnp.add, sums, apply_to_row(row)), None

        if not row_map.sums_rows:
            return jax.lax.map(apply_to_row, rows)
        zeros = [jnp.zeros(*spec) for spec in row_map.function.outputs]
        sums, _ = jax.lax.scan(accumulate_row, zeros, rows)  # type: ignore[arg-type]
        return jax.lax.psum(sums, mesh.axis_names) if mesh else sums

    if mesh is None:
        return map_local_rows(shared_arguments, rows)
    sharded_spec = PartitionSpec(*mesh.axis_names)
    map_shards = jax.shard_map(
        map_local_rows,
        mesh=mesh,
        in_specs=(PartitionSpec(), sharded_spec),
        out_specs=PartitionSpec() if row_map.sums_rows else sharded_spec,
        check_vma=False,
    )
    row_count = len(rows[0])
    if row_count % mesh.size == 0:
        return map_shards(shared_arguments, rows)
    assert not row_map.sums_rows  # Only evaluation has uneven batches, and it sums no gradients.
    padding = (0, -row_count % mesh.size)
    padded_rows = [jnp.pad(array, [padding, *[(0, 0)] * (array.ndim - 1)]) for array in rows]
    return [array[:row_count] for array in map_shards(shared_arguments, padded_rows)]


def _get_output_types(*_: object, function: LoweredFunction, mesh: Mesh | None) -> list[object]:
    return [jax.core.ShapedArray(*spec) for spec in function.outputs]


_primitive = Primitive("call_lowered")
_primitive.multiple_results = True
_primitive.def_abstract_eval(_get_output_types)
mlir.register_lowering(_primitive, _lower_call)
