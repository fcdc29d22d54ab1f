"""Input generators, which read data as batches, and writers of records and episodes."""

from t2r.data.abstract_input_generator import AbstractInputGenerator
from t2r.data.array_input_generators import (
    ArrayInputGenerator,
    DefaultConstantInputGenerator,
    DefaultRandomInputGenerator,
)
from t2r.data.batch_request import Batches, BatchRequest
from t2r.data.buckets.input_generator import BucketedInputGenerator
from t2r.data.example_scan import DataReport
from t2r.data.fitting import fit_statistics
from t2r.data.record_input_generators import (
    DefaultRecordInputGenerator,
    WeightedRecordInputGenerator,
)
from t2r.data.replay import EpisodeLog, ReplayInputGenerator
from t2r.data.task_input_generators import FunctionTaskInputGenerator, TaskRecordInputGenerator
from t2r.data.windows.input_generator import EpisodeInputGenerator
from t2r.episodes import Episode, EpisodeReader, open_episodes
from t2r.records.parser import create_parse_tf_example_fn
from t2r.records.writer import RecordWriter, read_specs

__all__ = [
    "AbstractInputGenerator",
    "ArrayInputGenerator",
    "BatchRequest",
    "Batches",
    "BucketedInputGenerator",
    "DataReport",
    "DefaultConstantInputGenerator",
    "DefaultRandomInputGenerator",
    "DefaultRecordInputGenerator",
    "Episode",
    "EpisodeInputGenerator",
    "EpisodeLog",
    "EpisodeReader",
    "FunctionTaskInputGenerator",
    "RecordWriter",
    "ReplayInputGenerator",
    "TaskRecordInputGenerator",
    "WeightedRecordInputGenerator",
    "create_parse_tf_example_fn",
    "fit_statistics",
    "open_episodes",
    "read_specs",
]
