"""Arranges rows of examples into batches of meta-learning tasks."""

from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf

from t2r.data.batch_request import Batches, BatchRequest
from t2r.errors import T2RError
from t2r.graphs.callbacks import create_python_dataset
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.preprocessors.task_axes import get_examples_per_task, merge_task_axis, split_task_axis
from t2r.specs import collect_auxiliary_specs
from t2r.specs.tasks import ExampleGroup, TaskLayout

_DEFAULT_GROUP_SIZE = 2  # For a model that accepts any number of examples.


class TaskBatcher:
    """Creates the batches of a request for tasks.

    A row contains the examples of one task: first the condition, then the inference examples.

    Attributes:
        example_group: The specs of a single example.
        examples_per_task: The length of a row.
    """

    def __init__(self, request: BatchRequest) -> None:
        if request.portable_shard:
            raise T2RError(
                "Tasks are sampled in this process, so they do not support a tf.data service. "
                "Store one complete task per record, and use a DefaultRecordInputGenerator."
            )
        self._request = request
        self._layout = TaskLayout.from_specs(request.feature_spec, request.label_spec)
        self._condition_count = self._layout.condition.example_count or _DEFAULT_GROUP_SIZE
        inference_count = self._layout.inference.example_count or _DEFAULT_GROUP_SIZE
        self.example_group = self._layout.condition
        self.examples_per_task = self._condition_count + inference_count

    def create_batches[Rows](
        self,
        generate_rows: Callable[[], Iterable[object]],
        signature: object,
        load_examples: Callable[[ExampleGroup, Rows], Batch],
    ) -> Batches:
        """Returns batches in the task layout.

        Args:
            generate_rows: Yields structures of arrays of the shape (tasks, examples, ...).
            signature: The `tf.TensorSpec` structure of those.
            load_examples: Converts the examples of one group, with the first two axes merged, to
                (features, labels).
        """
        layout = self._layout
        request = self._request

        def load_group(group: ExampleGroup, rows: Rows, columns: slice) -> Batch:
            examples = tf.nest.map_structure(lambda tensor: tensor[:, columns], rows)
            batch = load_examples(group, merge_task_axis(examples))
            return split_task_axis(batch, get_examples_per_task(examples))

        def load_tasks(rows: Rows) -> Batch:
            features, labels = layout.join_groups(
                load_group(layout.condition, rows, slice(self._condition_count)),
                load_group(layout.inference, rows, slice(self._condition_count, None)),
            )
            batch_shape = tf.shape(tf.nest.flatten(rows)[0])[:1]
            example_counts = tf.fill(batch_shape, np.int64(_DEFAULT_GROUP_SIZE))
            features |= dict.fromkeys(collect_auxiliary_specs(layout.feature_spec), example_counts)
            return features, None if request.label_spec is None else labels

        dataset = create_python_dataset(generate_rows, signature)
        dataset = dataset.rebatch(request.batch_size, request.is_endless).prefetch(2)
        return Batches(dataset, load_tasks)
