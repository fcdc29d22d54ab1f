"""Indexes the messages of a bag, and determines which of them each step takes."""

import array
import collections
import dataclasses
import math
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from t2r.episodes.limits import MAX_STEPS, validate_count
from t2r.episodes.paths import sort_naturally
from t2r.episodes.ros.bag import Bag

_JOINT_STATE_TYPE = "sensor_msgs/msg/JointState"
_TEXT_TYPE = "std_msgs/msg/String"
_SOURCE = re.compile(r"(?P<topic>[^.:\s]+)(\.(?P<field_path>[\w.]+))?(?P<hold>:hold)?")
_MAX_GAP_PERIODS = 5
_MIN_GAP_LIMIT_NANOSECONDS = 500_000_000


class Source(NamedTuple):
    """A topic, a field path in its messages, and whether a message stays valid indefinitely."""

    topic: str
    field_path: str
    is_held: bool


def parse_source(text: object) -> Source:
    """Parses 'TOPIC[.FIELD][:hold]'. Raises ValueError for any other value."""
    if not isinstance(text, str) or not (match := _SOURCE.fullmatch(text)):
        raise ValueError(f"topics must have values such as '/joint_states.position', got {text!r}")
    return Source(match["topic"], match["field_path"] or "", bool(match["hold"]))


@dataclasses.dataclass(frozen=True)
class TopicIndex:
    """The receive time of each message of a topic, in nanoseconds.

    Attributes:
        times: The times in ascending order.
        joint_positions: For JointState, the positions in `times` of the messages that contain each
            joint, sorted by name. Several nodes may each publish some of the joints.
        is_text: Whether the messages are strings.
    """

    times: np.ndarray
    joint_positions: dict[str, np.ndarray]
    is_text: bool

    def list_streams(self, topic: str) -> dict[str, np.ndarray]:
        """Returns the times of each joint, or else of the entire topic, by description."""
        return {
            f"the joint '{joint}' of '{topic}'": self.times[positions]
            for joint, positions in self.joint_positions.items()
        } or {f"'{topic}'": self.times}


def index_topics(bag: Bag, topics: Collection[str]) -> dict[str, TopicIndex]:
    """Reads the messages of `topics` once. Raises ValueError if any is missing."""
    all_times = {topic: array.array("q") for topic in topics}
    joints: dict[str, dict[str, array.array[int]]] = {
        topic: collections.defaultdict(lambda: array.array("i")) for topic in topics
    }
    for topic, time, deserialize in bag.scan_topics(list(topics)):
        if bag.topics[topic].msgtype == _JOINT_STATE_TYPE:
            for joint in deserialize().name:
                joints[topic][joint].append(len(all_times[topic]))
        all_times[topic].append(time)
    indices = {}
    for topic in topics:
        times, info = np.array(all_times[topic], np.int64), bag.topics[topic]
        if not len(times):
            raise ValueError(f"'{topic}' has no messages")
        if len(times) < info.msgcount:
            raise ValueError(f"'{topic}' has {len(times):,} of its {info.msgcount:,} messages")
        if np.any(np.diff(times) < 0):
            raise ValueError(f"the receive times of '{topic}' decrease between files")
        positions = {name: np.array(joints[topic][name]) for name in sort_naturally(joints[topic])}
        indices[topic] = TopicIndex(times, positions, info.msgtype == _TEXT_TYPE)
    return indices


class Timeline:
    """The steps of one bag, from when every topic has a message until the first topic ends.

    Args:
        indices: The index of each topic.
        sources: The sources of all keys.
        rate: The number of steps per second.

    Attributes:
        length: The number of steps.
        truncation: Describes a topic that ended the episode early, or is ''.

    Raises:
        ValueError: The topics do not overlap, or one has a dropout.
    """

    def __init__(
        self, indices: dict[str, TopicIndex], sources: Iterable[Source], rate: float
    ) -> None:
        self.indices = indices
        self._period = 1e9 / rate
        streams: dict[str, np.ndarray] = {}
        periodic_streams: dict[str, np.ndarray] = {}
        for source in sources:
            index = indices[source.topic]
            streams |= (topic_streams := index.list_streams(source.topic))
            if not source.is_held and not index.is_text:
                periodic_streams |= topic_streams
        self._start = max(int(times[0]) for times in streams.values())
        last_time = max(int(times[-1]) for times in streams.values())
        stop = min((int(times[-1]) for times in periodic_streams.values()), default=last_time)
        self.truncation = ""
        hint = "If it is published only on change, append ':hold' to it in topics"
        for name, times in periodic_streams.items():
            if times[-1] <= self._start < last_time:
                raise ValueError(f"{name} ends by the time that all topics have started. {hint}")
            gaps = np.diff(times)
            # The lower median, so that one gap among few messages does not raise the limit.
            period = np.quantile(gaps, 0.5, method="lower") if len(gaps) else 0
            limit = max(_MAX_GAP_PERIODS * period, _MIN_GAP_LIMIT_NANOSECONDS, self._period)
            ages = np.minimum(times[1:], stop) - times[:-1]
            if len(dropouts := np.flatnonzero((ages > limit) & (times[1:] > self._start))):
                seconds = (times[dropouts[0]] - self._start) / 1e9
                raise ValueError(
                    f"{name} has no message for {gaps[dropouts[0]] / 1e9:.2f} s after "
                    f"{seconds:.2f} s, and the limit is {limit / 1e9:.2f} s. {hint}"
                )
            if times[-1] == stop and last_time - stop > limit:
                seconds = (last_time - stop) / 1e9
                self.truncation = f"The last {seconds:.2f} s are omitted: {name} stops. {hint}."
        self.length = math.floor((stop - self._start + 0.5) / self._period) + 1
        validate_count(self.length, MAX_STEPS, "steps")

    def find_latest(self, times: np.ndarray, steps: slice) -> np.ndarray:
        """Returns, for each of `steps`, the position of the last of `times` at or before it."""
        offsets = np.rint(np.arange(steps.start, steps.stop) * self._period).astype(np.int64)
        return times.searchsorted(self._start + offsets, side="right") - 1
