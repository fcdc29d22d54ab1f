"""The inner loop of MAML, which adapts a model to one task."""

import contextlib
import dataclasses
from typing import NamedTuple

import tensorflow as tf

from t2r.errors import T2RError
from t2r.models.abstract_model import AbstractT2RModel
from t2r.models.core.results import compute_batch_means, compute_losses, compute_outputs
from t2r.models.gradients import densify_gradients
from t2r.models.maml.task_variables import TaskVariables, Values
from t2r.modes import ModeKeys
from t2r.patching import patch_attribute
from t2r.preprocessors.meta_preprocessor import get_condition_mode
from t2r.specs.tasks import Examples


class Task(NamedTuple):
    """The inputs of one task, or of a batch of tasks if each tensor has a leading task axis.

    Attributes:
        task_index: The index of the task in the batch.
        condition: The examples to adapt to.
        inference: The examples to evaluate the adapted model on.
        example_counts: The unpadded number of examples, for each group that can be padded.
    """

    task_index: tf.Tensor
    condition: Examples
    inference: Examples
    example_counts: dict[str, tf.Tensor]


class TaskResult(NamedTuple):
    """The result of running a model on the examples of one task.

    Attributes:
        outputs: The outputs of the network.
        losses: The mean of each loss. Empty without labels.
        metrics: The mean of each metric. Empty without labels.
        penalties: The sum of the losses that layers have added, or an empty list.
        unadapted_outputs: The outputs before adaptation. Empty in training.
        state_updates: The new seed states and batch norm statistics, by variable key.
    """

    outputs: dict[str, tf.Tensor]
    losses: dict[str, tf.Tensor]
    metrics: dict[str, tf.Tensor]
    penalties: list[tf.Tensor]
    unadapted_outputs: dict[str, tf.Tensor]
    state_updates: Values

    @property
    def total_loss(self) -> tf.Tensor:
        """The sum of the losses and the penalties."""
        return tf.add_n([*self.losses.values(), *self.penalties])


@dataclasses.dataclass(frozen=True)
class InnerLoop:
    """Takes gradient steps on a task's condition examples, and then runs its inference examples."""

    model: AbstractT2RModel
    variables: TaskVariables
    mode: ModeKeys
    step_count: int
    first_order: bool

    def run_task(self, initial_values: Values, learning_rates: Values, task: Task) -> TaskResult:
        """Returns the result for the inference examples after adaptation. Assigns no variable.

        Args:
            initial_values: The values of the model's variables.
            learning_rates: The inner learning rate of each adapted variable.
            task: The examples of one task.
        """
        condition = task.condition
        if (example_count := task.example_counts.get("condition")) is not None:
            condition = tf.nest.map_structure(lambda x: x[:example_count], condition)
        values = self.variables.offset_seeds(initial_values, task.task_index)
        initial_seeds = {key: values[key] for key in self.variables.seed_keys}
        step_results = []
        if self.mode != ModeKeys.TRAIN:
            step_results.append(self._run_model(values, task.inference))
        statistics = {}
        for step in range(self.step_count):
            weights = {key: values[key] for key in learning_rates}
            with _patch_relu() if self.mode == ModeKeys.PREDICT else contextlib.nullcontext():
                loss = self._run_model(values, condition, is_condition=True).total_loss
            if self.mode == ModeKeys.TRAIN and step == 0:
                statistics = {key: values[key] for key in self.variables.momenta}
            if self.mode == ModeKeys.EVAL and step > 0:
                step_results.append(self._run_model(values, task.inference))
            values |= self._apply_gradient_step(weights, loss, learning_rates)
        if self.variables.momenta:  # The last step has also changed the batch statistics.
            self._run_model(values, condition, is_condition=True)
        result = self._run_model(values, task.inference)

        if self.mode == ModeKeys.EVAL:
            for step, step_result in enumerate([*step_results, result]):
                result.metrics[f"loss_after_{step}"] = step_result.total_loss
        seeds = {key: values[key] for key, seed in initial_seeds.items() if values[key] is not seed}
        return result._replace(
            unadapted_outputs=step_results[0].outputs if step_results else {},
            state_updates=seeds | statistics,
        )

    def _apply_gradient_step(self, weights: Values, loss: tf.Tensor, rates: Values) -> Values:
        gradient_list = tf.gradients(loss, list(weights.values()))
        gradients = densify_gradients(dict(zip(weights, gradient_list, strict=True)))
        if not gradients:
            raise T2RError("The loss does not depend on any variable of adapted_layers.")
        if self.first_order:
            gradients = tf.nest.map_structure(tf.stop_gradient, gradients)
        return {
            key: weights[key] - tf.cast(rates[key], gradient.dtype) * gradient
            for key, gradient in gradients.items()
        }

    def _run_model(
        self, values: Values, examples: Examples, is_condition: bool = False
    ) -> TaskResult:
        """Runs the model on `values`, and writes its state updates back to `values`.

        Batch norm computes its statistics from the condition examples only, so the output for an
        inference example does not depend on the other inference examples.
        """
        mode = get_condition_mode(self.mode) if is_condition else self.mode
        features, labels = examples
        labels = None if mode == ModeKeys.PREDICT else labels
        with self.variables.substitute_values(values, is_condition) as penalties:
            outputs = compute_outputs(self.model, features, labels, mode)
            if labels is None:
                results: tuple[Values, Values] = {}, {}
            else:
                results = compute_losses(self.model, features, labels, outputs, mode)
        losses, metrics = (compute_batch_means(tensors, features) for tensors in results)
        return TaskResult(outputs.to_dict(), losses, metrics, penalties, {}, {})


def _patch_relu() -> contextlib.AbstractContextManager[None]:
    """Replaces tf.nn.relu with an equivalent, because LiteRT has no op for its gradient."""

    def apply_relu(features: tf.Tensor, name: str | None = None) -> tf.Tensor:
        x = tf.convert_to_tensor(features)
        return x * tf.cast(x > 0, x.dtype)

    return patch_attribute(tf.nn, "relu", apply_relu)
