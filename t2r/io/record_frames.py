"""The header and the footer around each record in a TFRecord file."""

import struct

import google_crc32c

HEADER = struct.Struct("<QI")  # The record's length, and the checksum of that length.


def frame_record(record: bytes) -> bytes:
    """Returns `record` with its header and footer."""
    header = HEADER.pack(len(record), compute_checksum(len(record).to_bytes(8, "little")))
    return header + record + compute_checksum(record).to_bytes(4, "little")


def compute_checksum(data: bytes) -> int:
    """Returns the masked CRC-32C that the TFRecord format uses."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
