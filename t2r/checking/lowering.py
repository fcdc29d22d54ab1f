"""Lowers the steps of a config for devices that need not be present, and reports failures."""

import dataclasses
import re
from collections.abc import Iterable

import tensorflow as tf

from t2r.checking.report import Report
from t2r.jax_runtime.programs import LoweredStep
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.training.devices import find_virtual_cpus
from t2r.training.eval_step import EvalStep
from t2r.training.executors.lowering_errors import LoweringError, describe_string_input
from t2r.training.executors.source_lines import LocatedOp
from t2r.training.executors.step_lowering import StepLowerer
from t2r.training.train_step import TrainStep

_FLOAT64_TYPE = re.compile(r"[<x]f64>")
_FLOAT64_DTYPES = (tf.float64, tf.complex128)


def find_invalid_tpu_specs(preprocessor: AbstractPreprocessor, has_buckets: bool) -> list[str]:
    """Returns a message for each out-spec that is a string or has a dynamic shape.

    If `has_buckets`, the unbounded first axis of a spec counts as static.
    """
    problems = []
    specs = preprocessor.get_out_specs(ModeKeys.TRAIN) | preprocessor.get_out_specs(ModeKeys.EVAL)
    for path, spec in specs.items():
        if spec.dtype == tf.string:
            problems.append(describe_string_input(path))
        first_axis = 1 if has_buckets and spec.is_unbounded else 0
        if not spec.example_shape[first_axis:].is_fully_defined():
            problems.append(
                f"{path} has the dynamic shape {spec.example_shape}, but a TPU requires static "
                "shapes. Pad it in a preprocessor, or use a BucketedInputGenerator for each set."
            )
    return problems


def check_steps(
    report: Report,
    train_step: TrainStep,
    batch_specs: dict[ModeKeys, Batch],
    device_type: str,
    device_count: int,
    fsdp: bool,
) -> None:
    """Lowers the step of each mode in `batch_specs`, and adds its analysis or errors to `report`.

    Raises:
        T2RError: A step has a custom call that XLA does not implement.
    """
    from t2r.jax_runtime.analysis import analyze_step
    from t2r.jax_runtime.sharding import Layout

    layout = Layout.create(find_virtual_cpus(device_count), fsdp)
    lowerer = StepLowerer(train_step.built_model, train_step.get_state())
    eval_step = EvalStep(train_step.built_model)
    for mode, spec in batch_specs.items():
        try:
            if mode == ModeKeys.TRAIN:
                step = lowerer.lower_train_step(train_step, spec)
            else:
                step = lowerer.lower_eval_step(eval_step, spec)
        except LoweringError as error:
            report.add_problems(error.problems)
            continue
        analysis = analyze_step(step, layout, "cuda" if device_type == "gpu" else device_type)
        float64_ops = []
        if _uses_float64(step):
            ops = lowerer.locate_ops(train_step if mode == ModeKeys.TRAIN else eval_step, spec)
            float64_ops = _describe_float64_ops(ops)
        report.steps[str(mode)] = dataclasses.asdict(analysis) | {"float64_ops": float64_ops}


def _uses_float64(step: LoweredStep) -> bool:
    functions = [step.function, *(row_map.function for row_map in step.function.row_maps)]
    return any(_FLOAT64_TYPE.search(function.module) for function in functions)


def _describe_float64_ops(ops: Iterable[LocatedOp]) -> list[str]:
    """Returns '<source line>: <op type>' for the first float64 op of each source line."""
    descriptions: dict[str, str] = {}
    for op, line in ops:
        if op.type != "Const" and any(output.dtype in _FLOAT64_DTYPES for output in op.outputs):
            descriptions.setdefault(line, f"{line}: {op.type}")
    return list(descriptions.values())
