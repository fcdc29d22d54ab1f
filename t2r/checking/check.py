"""Validates a model, its data and its target devices against each other."""

from t2r.checking import lowering
from t2r.checking.datasets import NamedDataset, check_datasets, get_largest_batch_specs
from t2r.checking.report import Report
from t2r.data import AbstractInputGenerator
from t2r.errors import require_positive
from t2r.models import AbstractT2RModel, BuiltModel
from t2r.models.core.precision import create_model_preprocessor, resolve_precision
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor
from t2r.specs import flatten_specs
from t2r.training import bfloat16
from t2r.training.devices import require_device_type
from t2r.training.evaluation import EvalSets, get_named_eval_sets, require_input_generator
from t2r.training.input_pipeline import validate_batch_size
from t2r.training.padding_check import require_padding_invariance
from t2r.training.train_step import TrainStep

_DEFAULT_TPU_REPLICA_COUNT = 8


def check_config(
    t2r_model: AbstractT2RModel,
    input_generator_train: AbstractInputGenerator,
    input_generator_eval: EvalSets = None,
    device_type: str | None = None,
    num_replicas: int | None = None,
    precision: str | None = None,
    gradient_accumulation_steps: int = 1,
    max_records: int | None = None,
    executor: str | None = None,
    fsdp: bool = False,
) -> Report:
    """Checks on the local CPU whether `train_eval_model` would run with the same arguments.

    Args:
        t2r_model: The model.
        input_generator_train: The training data.
        input_generator_eval: The evaluation data: a generator, a dict of them by name, or None.
        device_type: The target, 'cpu' (the default), 'gpu' or 'tpu'. It need not be present.
        num_replicas: The number of target devices. The default is 8 for a TPU, and otherwise 1.
        precision: 'float32' or 'bfloat16'. The default depends on `device_type`.
        gradient_accumulation_steps: The number of microbatches in each training step.
        max_records: The approximate number of records to validate per dataset, or None for all.
        executor: 'tensorflow' or 'jax'. The default is JAX, except for a single CPU device.
        fsdp: Whether the devices shard the weights and the optimizer state.

    Returns:
        The report. Its `problems` are empty if all checks passed.

    Raises:
        T2RError: An argument is invalid, or the model cannot be built.
    """
    require_positive(max_records=max_records, num_replicas=num_replicas)
    generator = require_input_generator(input_generator_train)
    device_type = device_type or "cpu"
    require_device_type(device_type)
    replica_count = num_replicas or (_DEFAULT_TPU_REPLICA_COUNT if device_type == "tpu" else 1)
    precision = resolve_precision(device_type, precision)
    model = BuiltModel(t2r_model)  # In float32, it receives its optional tensors too.
    preprocessor = create_model_preprocessor(t2r_model, precision)
    report = Report(parameters=model.count_weights(), specs=_describe_specs(preprocessor, model))
    with report.collect_problems():
        validate_batch_size(generator.batch_size, replica_count, gradient_accumulation_steps)
    is_batch_divisible = not report.problems
    with report.collect_problems():
        TrainStep(model)
    with report.collect_problems():
        require_padding_invariance(model, generator)

    datasets = [NamedDataset("train", generator, ModeKeys.TRAIN)]
    for name, eval_generator in get_named_eval_sets(input_generator_eval).items():
        datasets.append(NamedDataset(name, eval_generator, ModeKeys.EVAL))
    is_data_valid = check_datasets(report, model, preprocessor, datasets, max_records)

    input_problems = bfloat16.find_removed_inputs(model, preprocessor)
    if device_type == "tpu":
        has_buckets = all(dataset.generator.has_buckets for dataset in datasets)
        input_problems += lowering.find_invalid_tpu_specs(preprocessor, has_buckets)
    if input_problems:
        report.add_problems(input_problems)
        return report

    if precision != model.precision:
        model = BuiltModel(t2r_model, precision)
    if preprocessor.casts_to_bfloat16 and is_data_valid:
        report.add_problems(bfloat16.find_rounding_problems(model, generator))
    uses_jax = executor == "jax" if executor else device_type != "cpu" or replica_count > 1
    if uses_jax and is_batch_divisible:
        with report.collect_problems():
            batch_specs = get_largest_batch_specs(model, datasets, is_data_valid)
            step = TrainStep(model, gradient_accumulation_steps)
            lowering.check_steps(report, step, batch_specs, device_type, replica_count, fsdp)
    return report


def _describe_specs(
    preprocessor: AbstractPreprocessor, model: BuiltModel
) -> dict[str, dict[str, str]]:
    """Returns the value of `Report.specs`."""
    stages = {"as read": preprocessor.get_in_specs(ModeKeys.TRAIN)}
    cast_steps = [preprocessor] if preprocessor.casts_to_bfloat16 else []
    for number, step in enumerate(preprocessor.get_steps() + cast_steps, 1):
        stages[f"after step {number}, {type(step).__name__}"] = step.get_out_specs(ModeKeys.TRAIN)
    outputs = stages["of the outputs"] = flatten_specs(
        model.compute_synthetic_outputs(ModeKeys.EVAL)
    )
    for key, spec in list(outputs.items()):
        outputs[key] = spec.from_spec(spec, shape=spec.shape[1:])
    return {name: {key: repr(specs[key]) for key in specs} for name, specs in stages.items()}
