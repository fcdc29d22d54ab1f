"""Sequence labeling without frame alignments, by connectionist temporal classification (CTC)."""

from typing import Any, override

import gin
import keras
import tensorflow as tf

from t2r.errors import T2RError, require_positive
from t2r.layers.ctc import compute_feasible_lengths, ctc_loss
from t2r.layers.ctc_decoding import beam_decode, edit_distance, greedy_decode
from t2r.models.abstract_model import Metrics, SpecStructure, Tensors
from t2r.models.masking.network import Operation
from t2r.models.supervised_models import SupervisedModel
from t2r.modes import ModeKeys
from t2r.schema.auxiliary_keys import Auxiliary
from t2r.specs import TensorSpecStruct

_LOGITS_LENGTH_KEY = Auxiliary.LENGTH.build_key("logits")


@gin.configurable
class CTCModel(SupervisedModel):
    """Predicts a list of class indices from a longer sequence of frames.

    Its outputs are `logits` and the decoded list under the label's key, each with its `_length`.
    Evaluation reports `edit_distance`, `label_error` and `sequence_error`. The metric `labels_cut`
    is the fraction of labels that were truncated because their sequence has too few steps.

    Args:
        network: Maps `(batch, steps, size)` to `(batch, steps, width)`. The model adds the dense
            layer that computes the logits.
        feature_spec: The specs of sequences that have equal numbers of frames.
        label_spec: The spec of one variable-length list of integers.
        classes: The number of classes, without the blank. Labels are in `[0, classes)`.
        frames_per_step: The number of frames that are concatenated to one step of the network.
            Each step emits at most one class.
        beam_width: The number of prefixes of the beam search. 1 selects greedy decoding.
        **kwargs: The arguments of AbstractT2RModel.
    """

    def __init__(
        self,
        network: Operation | None = None,
        feature_spec: SpecStructure | None = None,
        label_spec: SpecStructure | None = None,
        classes: int = gin.REQUIRED,
        frames_per_step: int = 1,
        beam_width: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, feature_spec, label_spec, **kwargs)
        require_positive(classes=classes, frames_per_step=frames_per_step, beam_width=beam_width)
        self.frames_per_step = frames_per_step
        self.beam_width = beam_width
        self.head = keras.layers.Dense(classes + 1)
        self.label_error = _RatioMetric()

    @override
    def inference_network_fn(
        self, features: TensorSpecStruct, labels: Tensors | None, mode: ModeKeys
    ) -> Tensors:
        key = self._get_label_key()
        spec = self._get_label_specs()[key]
        is_list = spec.example_shape.rank == 1 and (spec.is_sequence or spec.is_varlen)
        if not (is_list and spec.dtype.is_integer) or spec.is_optional:
            raise T2RError(
                f"The label '{key}' must be a required list of integers of any length, such as "
                f"ExtendedTensorSpec((None,), tf.int64), got {spec}."
            )
        stride = self.frames_per_step
        frames = self.join_frames(features, mode)
        frames = tf.pad(frames, [[0, 0], [0, -tf.shape(frames)[1] % stride], [0, 0]])
        steps = tf.reshape(frames, [tf.shape(frames)[0], -1, stride * frames.shape[-1]])
        step_counts = (self.count_frames(features, mode) + stride - 1) // stride
        logits = tf.cast(self.head(self.run_network(steps, step_counts)), tf.float32)
        if logits.shape.rank != 3 or not logits.shape[:2].is_compatible_with(steps.shape[:2]):
            raise T2RError(
                f"network must return an output for each step, but maps {steps.shape[:-1]} to "
                f"{logits.shape[:-1]}. To reduce the number of steps, set frames_per_step."
            )
        outputs = {"logits": logits, _LOGITS_LENGTH_KEY: step_counts}
        if mode == ModeKeys.TRAIN:
            return outputs
        if self.beam_width > 1:
            classes, lengths = beam_decode(logits, step_counts, self.beam_width)
        else:
            classes, lengths = greedy_decode(logits, step_counts)
        return outputs | {key: classes, Auxiliary.LENGTH.build_key(key): lengths}

    @override
    def model_train_fn(
        self, features: Tensors, labels: Tensors, inference_outputs: Tensors, mode: ModeKeys
    ) -> tuple[tf.Tensor, Metrics]:
        targets, lengths = self._get_class_lists(labels)
        step_counts = inference_outputs[_LOGITS_LENGTH_KEY]
        # A label that needs more steps than its sequence has would make the loss infinite.
        feasible_lengths = compute_feasible_lengths(step_counts, targets, lengths)
        loss = ctc_loss(inference_outputs["logits"], step_counts, targets, feasible_lengths)
        return loss, {"labels_cut": feasible_lengths < lengths}

    @override
    def model_eval_fn(
        self, features: Tensors, labels: Tensors, inference_outputs: Tensors, mode: ModeKeys
    ) -> Metrics:
        targets, lengths = self._get_class_lists(labels)
        distances = edit_distance(*self._get_class_lists(inference_outputs), targets, lengths)
        self.label_error.update_state(distances, lengths)
        return {
            "edit_distance": distances,
            "label_error": self.label_error,
            "sequence_error": distances > 0,
        }

    def _get_class_lists(self, tensors: Tensors) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the padded class indices under the label's key and their lengths, as int32."""
        key = self._get_label_key()
        lengths = tensors[Auxiliary.LENGTH.build_key(key)]
        return tf.cast(tensors[key], tf.int32), tf.cast(lengths, tf.int32)


class _RatioMetric(keras.Metric):
    """The sum of all numerators divided by the sum of all denominators."""

    def __init__(self) -> None:
        super().__init__(dtype="float32")
        self.sums = self.add_variable((2,), "zeros", name="sums")

    def update_state(self, numerators: tf.Tensor, denominators: tf.Tensor) -> None:
        """Adds a batch of values to both sums."""
        self.sums.assign_add(tf.cast(tf.reduce_sum([numerators, denominators], 1), tf.float32))

    def result(self) -> tf.Tensor:
        """Returns the ratio, with a denominator of at least 1."""
        return self.sums[0] / tf.maximum(self.sums[1], 1)
