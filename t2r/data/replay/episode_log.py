"""A directory of episodes that several processes append to while another process reads it."""

import posixpath
import time
import uuid
from collections.abc import Mapping, Sequence

from t2r.episodes.paths import normalize_path
from t2r.errors import T2RError, raise_problems
from t2r.io import filesystem
from t2r.io.atomic import write_atomically
from t2r.io.record_frames import frame_record
from t2r.records.encoder import RecordEncoder
from t2r.records.writer import SPECS_FILE, read_specs, write_specs
from t2r.specs import TensorSpecStruct, flatten_specs


class EpisodeLog:
    """Appends episodes to a directory that has the layout of a RecordWriter.

    Each `write` creates one file atomically, so a killed process leaves only complete episodes.

    Args:
        folder: The directory. It may already contain episodes with the same specs.
        specs: The specs of one episode, with `is_sequence=True` for the values of each step.

    Raises:
        T2RError: The directory contains episodes with different specs.
    """

    def __init__(self, folder: filesystem.PathLike, specs: Mapping[str, object]) -> None:
        self.directory = normalize_path(folder)
        self._encoder = RecordEncoder(specs)
        flat_specs = flatten_specs(specs)
        self._sequence_keys = {key for key, spec in flat_specs.items() if spec.is_sequence}
        new_specs = {key: spec.to_dict() for key, spec in flat_specs.items()}
        filesystem.make_directories(f"{self.directory}/train")
        if not filesystem.exists(f"{self.directory}/{SPECS_FILE}"):
            write_specs(self.directory, specs)
        stored_specs = {key: spec.to_dict() for key, spec in read_specs(self.directory).items()}
        all_keys = new_specs | stored_specs
        raise_problems(
            f"{self.directory} contains episodes with different specs for these keys",
            [key for key in all_keys if new_specs.get(key) != stored_specs.get(key)],
        )

    def write(self, episodes: Sequence[Mapping[str, object]]) -> None:
        """Writes one file that contains `episodes`, each of which maps spec keys to arrays.

        Raises:
            T2RError: An episode does not match the specs, or its sequences differ in length.
        """
        for episode in episodes:
            items = TensorSpecStruct(episode).items()
            lengths = {key: len(values) for key, values in items if key in self._sequence_keys}
            if len(set(lengths.values())) > 1:
                raise T2RError(
                    f"An episode's sequences differ in length: {lengths}. Store the final "
                    "observation as an extra step, with any action and reward 0."
                )
        content = b"".join(frame_record(self._encoder.encode(episode)) for episode in episodes)
        name = f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}.tfrecord"
        write_atomically(f"{self.directory}/train/{name}", content)


def list_logged_files(directory: filesystem.PathLike) -> list[str]:
    """Returns the names of the complete files in `directory`/train, oldest first."""
    names = filesystem.list_directory(posixpath.join(directory, "train"))
    return [name for name in names if ".tfrecord" in name and not name.startswith(".")]
