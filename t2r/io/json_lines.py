"""Reads and writes JSON Lines. As in TensorFlow Serving, `{"b64": ...}` represents bytes."""

import base64
import json
import math
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2r.errors import T2RError
from t2r.io.text_files import INVALID_UTF8_MESSAGE, TextBlock, is_utf8, read_blocks

_UNESCAPED_TEXT_PATTERN = r"^[ !#-\[\]-~]*$"  # Printable ASCII without quotes and backslashes.


def read_json_blocks(path: str, encoding: str, max_lines: int) -> Iterator[TextBlock]:
    """Like `read_blocks`, but rejects a file that is evidently not JSON Lines in `encoding`."""
    for block in read_blocks(path, encoding, max_lines):
        first_line = block.text.partition(b"\n")[0] if block.first_line == 1 else b""
        if b"\0" in first_line:  # Otherwise, each line would be reported as invalid.
            raise T2RError(f"{path} {INVALID_UTF8_MESSAGE}")
        if first_line.strip() in (b"[", b"{") or first_line.startswith(b"[{"):
            raise T2RError(f"{path} is one JSON document. JSON Lines has one object per line.")
        yield block


def parse_json_lines(block: TextBlock) -> tuple[dict[int, object], dict[int, str]]:
    """Returns the values of the valid lines and the errors of the others, by line number."""
    values = {}
    errors = {}
    for line_number, text in enumerate(block.text.split(b"\n"), block.first_line):
        if not is_utf8(text):
            errors[line_number] = f"the row {INVALID_UTF8_MESSAGE}"
        elif text.strip():
            try:
                values[line_number] = parse_json(text.decode())
            except T2RError as error:
                errors[line_number] = str(error)
    return values, errors


def parse_json(text: str) -> object:
    """Parses one JSON value, or raises a T2RError."""
    try:
        return json.loads(text, object_hook=_decode_base64 if '"b64"' in text else None)
    except json.JSONDecodeError as error:
        raise T2RError(f"invalid JSON: {error.msg}, at character {error.pos + 1}.") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise T2RError(f"invalid JSON: {error}.") from None


def format_json(value: object) -> str:
    """Returns compact JSON. NaN and infinity become null, and bytes become text or base64."""
    return json.dumps(_make_serializable(value), separators=(",", ":"))


def format_json_lines(columns: Mapping[str, pa.Array | list[object]]) -> bytes:
    """Returns one JSON object per row. Arrow does this many times faster than a loop over rows."""
    fragments: list[str | pa.Array] = []
    for name, column in columns.items():
        delimiter = "," if fragments else "{"
        fragments += [f"{delimiter}{format_json(name)}:", _format_column(column)]
    lines = pc.binary_join_element_wise(*fragments, "}\n", "")
    _, offsets, data = lines.buffers()
    return data[: np.frombuffer(offsets, np.int32)[len(lines)]].to_pybytes()


def _format_column(column: pa.Array | list[object]) -> pa.Array:
    """Returns the JSON text of each value."""
    if isinstance(column, list):
        return pa.array(map(format_json, column), pa.string())
    if pa.types.is_list(column.type):
        items = pa.ListArray.from_arrays(column.offsets, _format_column(column.values))
        texts = pc.binary_join_element_wise("[", pc.binary_join(items, ","), "]", "")
        texts = pc.if_else(column.is_valid(), texts, None) if column.null_count else texts
    elif column.type in (pa.string(), pa.binary()):
        if pc.match_substring_regex(column, _UNESCAPED_TEXT_PATTERN).false_count:
            return _format_column(column.to_pylist())
        texts = pc.binary_join_element_wise('"', column.cast(pa.string()), '"', "")
    else:
        texts = column.cast(pa.string())
        if pa.types.is_floating(column.type) and (is_finite := pc.is_finite(column)).false_count:
            texts = pc.if_else(is_finite, texts, None)
    return texts.fill_null("null")


def _make_serializable(value: object) -> object:
    if isinstance(value, bytes):
        return value.decode() if is_utf8(value) else {"b64": base64.b64encode(value).decode()}
    if isinstance(value, dict):
        return {key: _make_serializable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_make_serializable, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _decode_base64(fields: dict[str, str]) -> object:
    return base64.b64decode(fields["b64"], validate=True) if fields.keys() == {"b64"} else fields
