"""Records which weights and settings an export was written from, and its file checksums."""

import hashlib
import json
import zlib
from pathlib import Path

from t2r.keras_internals import is_seed_state
from t2r.models import BuiltModel
from t2r.models.core.identity import describe_model

PROVENANCE_FILE = "assets.extra/t2r_provenance.json"
FORMAT_VERSION = 1


def compute_source_digest(built_model: BuiltModel) -> str:
    """Returns a SHA-256 hash of the model's settings, statistics and current variable values."""
    digest = hashlib.sha256(json.dumps(describe_model(built_model.model)).encode())
    if built_model.dataset_description:
        digest.update(json.dumps(built_model.dataset_description, sort_keys=True).encode())
    for step in built_model.preprocessor.get_steps():
        for statistics in step.statistics.values():
            digest.update(statistics.mean.tobytes() + statistics.std.tobytes())
    for variable in built_model.get_state().values():
        if not is_seed_state(variable):  # Each training step resets the seed state.
            digest.update(variable.numpy().tobytes())
    return digest.hexdigest()


def write_provenance(directory: Path, source_digest: str) -> None:
    """Writes `source_digest` and the checksum of each file into a complete export."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    checksums = {path.relative_to(directory).as_posix(): _compute_checksum(path) for path in paths}
    provenance = {"format_version": FORMAT_VERSION, "source": source_digest, "files": checksums}
    (directory / PROVENANCE_FILE).write_text(json.dumps(provenance, indent=1))


def is_export_current(directory: Path, source_digest: str) -> bool:
    """Returns whether the export in `directory` is intact and has the digest `source_digest`."""
    try:
        provenance = json.loads((directory / PROVENANCE_FILE).read_bytes())
        return provenance["source"] == source_digest and all(
            _compute_checksum(directory / name) == checksum
            for name, checksum in provenance["files"].items()
        )
    except OSError, ValueError, KeyError, TypeError:
        return False


def _compute_checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())
