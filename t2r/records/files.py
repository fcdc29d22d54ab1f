"""Reads and writes TFRecord files on any file system.

TensorFlow's reader accepts a file that is truncated in a record header, allocates whatever length
a header declares, and names neither the file nor the record in its errors, so it is not used.
"""

import io
import itertools
import zlib
from collections.abc import Buffer, Iterator
from typing import Literal, overload, override

import google_crc32c
from isal import isal_zlib

from t2r.errors import T2RError
from t2r.io import filesystem
from t2r.io.record_frames import HEADER, compute_checksum, frame_record

MAX_RECORD_BYTES = 512 * 2**20

_BLOCK_BYTES = 2**18
_MAX_CACHED_LENGTH = 2**14
_WINDOW_BITS = {"GZIP": 31, "ZLIB": 15}


class BadRecordError(T2RError):
    """A record is corrupt, or does not match its specs. `index` counts from 0.

    Attributes:
        problem: The message without the location.
    """

    def __init__(self, path: str, index: int, problem: str) -> None:
        super().__init__(f"{path}, record {index}: {problem}")
        self.problem = problem


def detect_compression(path: str) -> str:
    """Returns '', 'GZIP' or 'ZLIB', according to the first bytes of the file.

    Raises:
        T2RError: The file is empty, or is not a TFRecord file.
    """
    with filesystem.open_file(path) as file:
        prefix = file.read(HEADER.size)
    if not prefix:
        raise T2RError(f"{path} is empty.")
    if len(prefix) == HEADER.size and HEADER.unpack(prefix)[1] == compute_checksum(prefix[:8]):
        return ""
    if prefix.startswith(b"\x1f\x8b"):
        return "GZIP"
    if prefix[0] & 0x0F == 8 and int.from_bytes(prefix[:2]) % 31 == 0 and len(prefix) > 7:
        return "ZLIB"
    raise T2RError(
        f"{path} is not a TFRecord file, or its first header is corrupt: it begins with {prefix!r}."
    )


@overload
def read_records(path: str, yield_errors: Literal[False] = False) -> Iterator[bytes]: ...
@overload
def read_records(path: str, yield_errors: bool) -> Iterator[bytes | BadRecordError]: ...
def read_records(path: str, yield_errors: bool = False) -> Iterator[bytes | BadRecordError]:
    """Yields the bytes of each record, after verifying its length and checksum.

    Args:
        path: An uncompressed, GZIP or ZLIB file.
        yield_errors: Whether to yield a BadRecordError instead of a corrupt or truncated record.

    Raises:
        BadRecordError: A record is corrupt. Corruption that makes the rest of the file unreadable
            is always raised.
    """
    index = 0
    lengths_by_header: dict[bytes, int] = {}  # Verifying a header takes as long as a short read.
    try:
        with io.BufferedReader(_DecompressedFile(path), _BLOCK_BYTES) as stream:
            read = stream.read
            compute_crc = google_crc32c.value
            for index in itertools.count():
                header = read(12)
                length = lengths_by_header.get(header)
                if length is None:
                    if not header:
                        break
                    length = _parse_length(header, path, index)
                    if length < _MAX_CACHED_LENGTH:
                        lengths_by_header[header] = length
                record = read(length)
                footer = read(4)
                # This is `compute_checksum`, inlined to save a call per record.
                crc = compute_crc(record)
                checksum = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
                if footer == checksum.to_bytes(4, "little"):
                    yield record
                    continue
                if len(footer) < 4:
                    raise EOFError(f"expected {length + 4} bytes, found {len(record + footer)}")
                error = BadRecordError(path, index, "the record is corrupt: checksum mismatch.")
                if not yield_errors:
                    raise error
                yield error
    except EOFError as cause:
        error = BadRecordError(path, index, f"the file is truncated: {cause}.")
        if not yield_errors:
            raise error from None
        yield error
    except isal_zlib.error as cause:  # type: ignore[misc]
        problem = f"the compressed data is corrupt, at or shortly after this record ({cause})."
        raise BadRecordError(path, index, problem) from None
    else:
        if index == 0:
            raise T2RError(f"{path} is empty: it contains no records.")


def _parse_length(header: bytes, path: str, index: int) -> int:
    if len(header) < HEADER.size:
        raise EOFError(f"expected a header of {HEADER.size} bytes, found {len(header)}")
    length, expected_checksum = HEADER.unpack(header)
    if expected_checksum != compute_checksum(header[:8]):
        problem = "the header is corrupt, so the rest of the file cannot be read."
        raise BadRecordError(path, index, problem)
    if length > MAX_RECORD_BYTES:
        problem = f"the record has {length:,} bytes, and the limit is {MAX_RECORD_BYTES:,}."
        raise BadRecordError(path, index, problem)
    return length


class _DecompressedFile(io.RawIOBase):
    """The uncompressed bytes of a file."""

    def __init__(self, path: str) -> None:
        self._window_bits = _WINDOW_BITS.get(detect_compression(path), 0)
        self._decompressor = isal_zlib.decompressobj(self._window_bits)
        self._file = filesystem.open_file(path)

    @override
    def readable(self) -> bool:
        return True

    @override
    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        data = self._decompress(len(view)) if self._window_bits else self._file.read(len(view))
        view[: len(data)] = data
        return len(data)

    @override
    def close(self) -> None:
        if hasattr(self, "_file"):  # The finalizer also runs if the constructor has failed.
            self._file.close()
        super().close()

    def _decompress(self, max_bytes: int) -> bytes:
        while True:
            decompressor = self._decompressor
            pending_data = (
                decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
            )
            compressed_data = pending_data or self._file.read(_BLOCK_BYTES)
            if decompressor.eof:
                if not compressed_data:
                    return b""
                # Files that were concatenated with `cat` contain several streams.
                self._decompressor = isal_zlib.decompressobj(self._window_bits)
            if data := self._decompressor.decompress(compressed_data, max_bytes):
                return data
            if not compressed_data and not self._decompressor.eof:
                raise EOFError("the compressed stream has no end marker")


class RecordFileWriter:
    """Writes one TFRecord file. `compression` is None, 'GZIP' or 'ZLIB'."""

    def __init__(self, path: str, compression: str | None = None) -> None:
        self._compressor = None
        if compression:
            self._compressor = zlib.compressobj(wbits=_WINDOW_BITS[compression])
        self._file = filesystem.open_file(path, "wb")

    def write(self, record: bytes) -> None:
        """Appends a serialized record."""
        frame = frame_record(record)
        self._file.write(self._compressor.compress(frame) if self._compressor else frame)

    def close(self) -> None:
        """Flushes and closes the file."""
        with self._file:
            if self._compressor:
                self._file.write(self._compressor.flush())
