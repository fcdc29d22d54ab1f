"""Reads each bag as one episode, which is resampled at a fixed rate."""

import collections
import contextlib
import functools
import math
import numbers
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from absl import logging

from t2r.episodes.reader import Dimensions, Episode, IndexedReader
from t2r.episodes.ros.bag import Bag, Message, find_corrupt_file
from t2r.episodes.ros.messages import convert_message
from t2r.episodes.ros.timeline import Source, Timeline, index_topics, parse_source
from t2r.errors import T2RError, import_extra, wrap_errors

_MAX_OPEN_BAGS = 16
_JOINT_FIELDS = ("position", "velocity", "effort")


class RosBagReader(IndexedReader):
    """Each step takes, of each topic, the last message that was received at or before the step.

    Args:
        path: The location of the dataset.
        bags: The directory or the file of each bag.
        topics: For each key, 'TOPIC[.FIELD][:hold]', such as '/joint_states.position'. With
            ':hold', a message stays valid until the next one, however late that is.
        rate: The number of steps per second.

    Raises:
        T2RError: `topics` or `rate` is missing or invalid. The message lists the stored topics.
    """

    format = "ROS bag"

    def __init__(
        self,
        path: str,
        bags: Sequence[str],
        topics: Mapping[str, str] | None = None,
        rate: float | None = None,
    ) -> None:
        import_extra("rosbags", "ros", "Reading a ROS bag")
        self._lock = threading.Lock()
        self._open_bags: collections.OrderedDict[str, Bag] = collections.OrderedDict()
        weakref.finalize(self, _close_bags, self._open_bags)
        if not topics or rate is None:
            raise T2RError(self._describe_options(path, bags))
        if not isinstance(topics, Mapping):
            raise T2RError(f"topics must map each key to a topic, got {topics!r}.")
        if not isinstance(rate, numbers.Real) or not 0 < rate < math.inf:
            raise T2RError(f"rate must be a positive number of steps per second, got {rate!r}.")
        self._sources: dict[str, Source] = {key: parse_source(text) for key, text in topics.items()}
        self.frame_rate = float(rate)
        timelines: dict[str, Timeline] = {}
        dimensions: dict[str, dict[str, Dimensions]] = {}
        errors: dict[str, T2RError] = {}
        for bag_path in bags:
            try:
                timeline = self._create_timeline(bag_path, float(rate))
                dimensions[bag_path] = self._find_dimensions(bag_path, timeline)
                timelines[bag_path] = timeline
            except T2RError as error:
                errors[bag_path] = error
        errors |= _find_joint_mismatches(timelines)
        timelines = {name: timeline for name, timeline in timelines.items() if name not in errors}
        self.omissions = {
            name: item.truncation for name, item in timelines.items() if item.truncation
        }
        for name, reason in self.omissions.items():
            logging.warning(f"{name}: {reason}")
        self.dimensions = next((dimensions[name] for name in timelines), {})
        episodes = [
            Episode.from_error(index, name, errors[name])
            if name in errors
            else Episode(
                index,
                name,
                timelines[name].length,
                functools.partial(self._fetch_steps, name, timelines[name]),
            )
            for index, name in enumerate(bags)
        ]
        super().__init__(path, list(topics), episodes)

    @contextlib.contextmanager
    def _open_bag(self, path: str) -> Iterator[Bag]:
        """Provides exclusive access to a bag. The most recently used bags stay open."""
        with self._lock:
            if path not in self._open_bags:
                if len(self._open_bags) == _MAX_OPEN_BAGS:
                    self._open_bags.popitem(last=False)[1].close()
                try:
                    self._open_bags[path] = Bag(path)
                except Exception:
                    with wrap_errors(find_corrupt_file(path)):
                        raise
            self._open_bags.move_to_end(path)
            yield self._open_bags[path]

    def _describe_options(self, path: str, bags: Sequence[str]) -> str:
        errors = []
        for bag_path in bags:
            try:
                with self._open_bag(bag_path) as bag:
                    example = {"state": next(iter(bag.topics), "/joint_states")}
                    return (
                        f"To read {path}, set `topics`, which maps keys to topics, and `rate` in "
                        f"Hz, such as topics={example!r}, rate=10. {bag_path} has these topics:\n"
                        f"{bag.describe_topics()}"
                    )
            except T2RError as error:
                errors.append(str(error))
        return errors[0]

    def _create_timeline(self, path: str, rate: float) -> Timeline:
        topics = dict.fromkeys(source.topic for source in self._sources.values())
        with wrap_errors(path), self._open_bag(path) as bag:
            return Timeline(index_topics(bag, topics), self._sources.values(), rate)

    def _find_dimensions(self, path: str, timeline: Timeline) -> dict[str, Dimensions]:
        dimensions = {}
        for key, source in self._sources.items():
            index = timeline.indices[source.topic]
            names: tuple[str, ...] | None = tuple(index.joint_positions)
            if not _reads_joints(source, timeline):
                with wrap_errors(f"{path}: '{source.topic}'"), self._open_bag(path) as bag:
                    ((_, message),) = bag.read_messages(source.topic, index.times, np.array([0]))
                    names = convert_message(message, source.field_path).names
            if names:
                dimensions[key] = Dimensions(names)
        return dimensions

    def _fetch_steps(self, path: str, timeline: Timeline, key: str, steps: slice) -> np.ndarray:
        if steps.start >= steps.stop:
            return self._fetch_steps(path, timeline, key, slice(0, 1))[:0]
        source = self._sources[key]
        index = timeline.indices[source.topic]
        with self._open_bag(path) as bag:
            if _reads_joints(source, timeline):
                columns = {
                    joint: positions[timeline.find_latest(index.times[positions], steps)]
                    for joint, positions in index.joint_positions.items()
                }
                messages = bag.read_messages(
                    source.topic, index.times, np.array([*columns.values()])
                )
                field = source.field_path or "position"
                values = {position: _map_joints(message, field) for position, message in messages}
                return np.array(
                    [[values[item][joint] for item in column] for joint, column in columns.items()]
                ).T
            positions = timeline.find_latest(index.times, steps)
            arrays = {
                position: convert_message(message, source.field_path).array
                for position, message in bag.read_messages(source.topic, index.times, positions)
            }
        if len(shapes := {array.shape for array in arrays.values()}) > 1:
            raise ValueError(f"the messages of '{source.topic}' have the shapes {sorted(shapes)}")
        return np.stack([arrays[position] for position in positions])


def _reads_joints(source: Source, timeline: Timeline) -> bool:
    has_joints = bool(timeline.indices[source.topic].joint_positions)
    return has_joints and source.field_path in ("", *_JOINT_FIELDS)


def _map_joints(message: Message, field: str) -> dict[str, float]:
    values = getattr(message, field)
    if len(values) != len(message.name):
        raise ValueError(f"a message has {len(values)} values of {field} for {message.name}")
    return dict(zip(message.name, values, strict=True))


def _find_joint_mismatches(timelines: Mapping[str, Timeline]) -> dict[str, T2RError]:
    """Returns an error for each bag whose joints differ from those of most bags."""
    errors: dict[str, T2RError] = {}
    for topic in next((timeline.indices for timeline in timelines.values()), {}):
        joints = {path: (*item.indices[topic].joint_positions,) for path, item in timelines.items()}
        ((expected, _),) = collections.Counter(joints.values()).most_common(1)
        errors |= {
            path: T2RError(f"{path}: '{topic}' has the joints {names}, but others have {expected}.")
            for path, names in joints.items()
            if names != expected
        }
    return errors


def _close_bags(bags: Mapping[str, Bag]) -> None:
    for bag in bags.values():
        bag.close()
