"""Evaluates a model on each example of a dataset exactly once."""

import collections
from collections.abc import Iterator, Mapping

import tensorflow as tf

from t2r.data import AbstractInputGenerator
from t2r.errors import T2RError
from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.progress import create_progress_bar
from t2r.training.executors import Executor
from t2r.training.metrics_log import Row

EvalSets = AbstractInputGenerator | Mapping[str, AbstractInputGenerator] | None


class Evaluator:
    """Evaluates a model on one evaluation set, each time it is called.

    The model never receives a padding row, so scalar means and Keras metrics are as exact as
    per-example values.

    Args:
        executor: Runs the evaluation step.
        generator: The evaluation data.
        max_batch_count: The maximum number of batches per call. None reads one full pass.
        seed: Seeds the preprocessor.
        host_count: The number of hosts, all of which must take part in each call.

    Attributes:
        dataset: The preprocessed batches.
    """

    def __init__(
        self,
        executor: Executor,
        generator: AbstractInputGenerator,
        max_batch_count: int | None = None,
        seed: int = 0,
        host_count: int = 1,
    ) -> None:
        self._executor, self._generator, self._host_count = executor, generator, host_count
        preprocessor = executor.eval_step.built_model.preprocessor
        dataset = generator.create_dataset(preprocessor, ModeKeys.EVAL, seed)
        if max_batch_count is None and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise T2RError(f"{type(generator).__name__} is infinite, so eval_steps must be set.")
        self.dataset = dataset.take(max_batch_count or -1).prefetch(2)
        executor.prepare_evaluation(self.iterate_batches())

    def __call__(self, *, on_all_hosts: bool = False) -> Row:
        """Returns the mean of each metric, and the number of `examples`.

        Args:
            on_all_hosts: Whether every host makes this call, which is never true in a hook.

        Raises:
            T2RError: The call would deadlock without the other hosts, or the dataset is empty.
        """
        if self._host_count > 1 and not on_all_hosts:
            raise T2RError(
                f"With {self._host_count} hosts, a hook cannot evaluate, since it runs only on the "
                "chief. Use run.evaluations, or run.model.predict."
            )
        executor = self._executor
        example_count = 0
        sums: dict[str, float] = collections.defaultdict(float)
        executor.eval_step.reset_metrics()
        with executor.enter_evaluation(), create_progress_bar("Evaluating", "examples") as bar:
            for batch in self.iterate_batches():
                row_count = len(tf.nest.flatten(batch)[0])
                for name, mean in executor.run_eval_step(batch, self.dataset.element_spec).items():
                    sums[name] += mean * row_count
                example_count += row_count
                bar.update(row_count)
        if not example_count:
            raise T2RError("input_generator_eval has no examples.")
        means = {name: total / example_count for name, total in sums.items()}
        keras_results = executor.eval_step.get_metric_results()
        return {"loss": means["loss"], **means, **keras_results, "examples": example_count}

    def iterate_batches(self) -> Iterator[Batch]:
        """Yields (features, labels). If reading fails, the error names the invalid record."""
        with self._generator.explaining_errors(ModeKeys.EVAL):
            yield from self.dataset


def get_named_eval_sets(eval_sets: EvalSets) -> dict[str, AbstractInputGenerator]:
    """Converts `input_generator_eval` to a dict. A single generator gets the name 'eval'."""
    if isinstance(eval_sets, Mapping):
        return {name: require_input_generator(generator) for name, generator in eval_sets.items()}
    return {} if eval_sets is None else {"eval": require_input_generator(eval_sets)}


def require_input_generator(generator: object) -> AbstractInputGenerator:
    """Returns `generator`, or raises a T2RError if it is not an input generator."""
    if not isinstance(generator, AbstractInputGenerator):
        raise T2RError(
            f"Expected an input generator, got {generator!r}. In gin, instantiate a class with "
            "parentheses: @DefaultRecordInputGenerator()."
        )
    return generator
