"""The argument and the result of `AbstractInputGenerator._create_batches`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import tensorflow as tf

from t2r.data.partitioning import HostShard
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor
from t2r.specs import TensorSpecStruct, flatten_specs


@dataclasses.dataclass(frozen=True)
class BatchRequest:
    """Describes the batches that an input generator must create.

    If `is_endless`, they are an infinite shuffled stream of full batches that begins at position
    `start`. Otherwise they contain every example once, and the last batch may be smaller.

    Attributes:
        feature_spec: The flat specs of the features to read.
        label_spec: The flat specs of the labels to read, or None in the mode PREDICT.
        mode: Selects the data, such as the training or the validation split.
        spec_owner: The name of the class that declares the specs, for error messages.
        batch_size: The number of examples per batch, on all hosts together. It can differ from the
            generator's own `batch_size`.
        seed: Determines the order of the examples. It is the same on all hosts.
        start: The number of examples of that order that all hosts together have consumed.
        one_pass: Whether to read every example once and in order, even in the mode TRAIN.
        portable_shard: If not None, a tf.data service runs the dataset, which must not call Python
            and must read only this (host_index, host_count) shard.
        shard: (host_index, host_count). A generator that ignores it is sharded by slicing.
    """

    feature_spec: TensorSpecStruct
    label_spec: TensorSpecStruct | None
    mode: ModeKeys
    spec_owner: str
    batch_size: int = 1
    seed: int = 0
    start: int = 0
    one_pass: bool = False
    portable_shard: HostShard | None = None
    shard: HostShard = (0, 1)

    @classmethod
    def from_preprocessor(
        cls, preprocessor: AbstractPreprocessor, mode: ModeKeys, **fields: Any
    ) -> Self:
        """Returns a request for the in-specs of `preprocessor`. `fields` sets other attributes."""
        mode = ModeKeys(mode)
        has_labels = mode != ModeKeys.PREDICT
        return cls(
            flatten_specs(preprocessor.get_in_feature_specification(mode)),
            flatten_specs(preprocessor.get_in_label_specification(mode)) if has_labels else None,
            mode,
            preprocessor.in_specs_owner,
            **fields,
        )

    @property
    def is_endless(self) -> bool:
        """Whether the batches must be an infinite shuffled stream."""
        return self.mode == ModeKeys.TRAIN and not self.one_pass

    @property
    def specs(self) -> TensorSpecStruct:
        """All specs, with the key prefixes 'features/' and 'labels/'."""
        return flatten_specs({"features": self.feature_spec, "labels": self.label_spec})

    def divide_among_hosts(self) -> Self:
        """Returns a request whose `batch_size` and `start` count only this host's examples."""
        host_count = self.shard[1]
        return dataclasses.replace(
            self, batch_size=self.batch_size // host_count, start=self.start // host_count
        )


@dataclasses.dataclass(frozen=True)
class Batches:
    """A dataset of batches, and the function that loads each of them.

    Attributes:
        dataset: Has one element per batch. Each tensor of an element has a leading batch axis.
        load: Converts an element to (features, labels) with TensorFlow ops. The default returns the
            element unchanged. It runs in parallel on several batches, so put parsing and decoding
            here. It receives only this host's rows: an element is sliced first, unless its static
            batch size is already that of one host.
    """

    dataset: tf.data.Dataset
    load: Callable[[Any], tuple[object, object]] = lambda element: element
