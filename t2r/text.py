"""Tokenizes text without TensorFlow, identically in training and on the robot."""

import base64
import functools
import os
import re
import string
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from t2r.errors import T2RError, import_extra

if TYPE_CHECKING:
    from sentencepiece import SentencePieceProcessor

PADDING_ID = 0
END_ID = 1
UNKNOWN_ID = 2
_FIRST_TOKEN_ID = 3
_KINDS = ("bytes", "characters", "words", "sentencepiece")
_ENCODE_CACHE_SIZE = 2**12  # A dataset repeats a few instructions many times.


class Tokenizer:
    """Maps text to token IDs from 3 up. 0 is padding, 1 ends the text, and 2 is an unknown token.

    Args:
        kind: 'bytes' of UTF-8, 'characters', 'words' or 'sentencepiece'.
        vocabulary: For 'characters', a string of characters; the default is printable ASCII. For
            'words', a list, or a file with one word per line; case is ignored. For 'sentencepiece',
            the model's path or bytes.

    Attributes:
        size: The number of token IDs, which is the input size of an embedding.

    Raises:
        T2RError: `kind` is unknown, or `vocabulary` is missing or invalid.
    """

    def __init__(
        self,
        kind: str = "bytes",
        vocabulary: str | os.PathLike[str] | bytes | Sequence[str] | None = None,
    ) -> None:
        if kind not in _KINDS:
            raise T2RError(f"kind must be one of {_KINDS}, not {kind!r}.")
        if kind == "bytes" and vocabulary is not None:
            raise T2RError("vocabulary must be None if kind is 'bytes'.")
        if kind in ("words", "sentencepiece") and vocabulary is None:
            raise T2RError(f"kind={kind!r} requires a vocabulary.")
        # Checkpoints record `_kind`, `_vocabulary` and `size` as settings, by name.
        self._kind = kind
        self._vocabulary = cast(Any, vocabulary)  # Its type depends on `kind`.
        if kind == "bytes":
            self.size = _FIRST_TOKEN_ID + 256
        elif kind == "sentencepiece":
            if not isinstance(vocabulary, bytes):
                self._vocabulary = _read_vocabulary_file(self._vocabulary)
            self._processor = _load_sentencepiece(self._vocabulary)
            self.size = _FIRST_TOKEN_ID + self._processor.get_piece_size()
        else:
            parse_vocabulary = _parse_words if kind == "words" else _parse_characters
            self._vocabulary = parse_vocabulary(self._vocabulary)
            self._token_ids = {
                token: token_id for token_id, token in enumerate(self._vocabulary, _FIRST_TOKEN_ID)
            }
            self.size = _FIRST_TOKEN_ID + len(self._token_ids)
        self._encode_cached = functools.lru_cache(_ENCODE_CACHE_SIZE)(self.encode)

    def encode(self, text: str | bytes) -> tuple[int, ...]:
        """Returns the token IDs of `text`, followed by the end token."""
        text = _normalize_text(text.decode(errors="replace") if isinstance(text, bytes) else text)
        if self._kind == "bytes":
            token_ids = [_FIRST_TOKEN_ID + byte for byte in text.encode()]
        elif self._kind == "sentencepiece":
            unknown_piece_id = self._processor.unk_id()
            token_ids = [
                UNKNOWN_ID if piece_id == unknown_piece_id else _FIRST_TOKEN_ID + piece_id
                for piece_id in self._processor.encode(text)
            ]
        else:
            is_words = self._kind == "words"
            tokens = _get_word_pattern().findall(_fold_case(text)) if is_words else text
            token_ids = [self._token_ids.get(token, UNKNOWN_ID) for token in tokens]
        return (*token_ids, END_ID)

    def encode_batch(self, texts: np.ndarray, length: int, clip: bool = False) -> np.ndarray:
        """Returns a padded int32 row of token IDs for each text.

        Args:
            texts: A vector of strings or bytes.
            length: The size of a row, including the end token.
            clip: Whether to truncate a longer text. The default is a T2RError.
        """
        rows = np.full((len(texts), length), PADDING_ID, np.int32)
        for row, text in zip(rows, texts, strict=True):
            token_ids = self._encode_cached(text)
            if len(token_ids) > length and not clip:
                raise T2RError(
                    f"{text[:80]!r} has {len(token_ids)} tokens including the end token, but the "
                    f"limit is {length}. Increase max_tokens, or declare a longer shape or "
                    "varlen_clip=True."
                )
            row[: len(token_ids)] = (*token_ids[:-1][: length - 1], END_ID)
        return rows

    def to_json(self) -> dict[str, object]:
        """Returns the JSON fields for `from_json`. They embed the vocabulary instead of a path."""
        is_binary = self._kind == "sentencepiece"
        vocabulary = base64.b64encode(self._vocabulary).decode() if is_binary else self._vocabulary
        return {"kind": self._kind, "vocabulary": vocabulary}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Inverts `to_json`."""
        kind = fields["kind"]
        vocabulary = fields["vocabulary"]
        if kind == "sentencepiece":
            return cls(kind, base64.b64decode(vocabulary))
        return cls(kind, vocabulary and list(vocabulary))  # A string would be read as a path.


@functools.cache
def _get_word_pattern() -> re.Pattern[str]:
    r"""Extends \w with the combining marks that many scripts use for vowels."""
    characters = map(chr, range(0x1F000))
    marks = "".join(char for char in characters if unicodedata.category(char)[0] == "M")
    return re.compile(rf"[\w{marks}]+(?:['-][\w{marks}]+)*|\S")


def _normalize_text(text: str) -> str:
    """Composes accents, which some keyboards produce as separate code points."""
    return unicodedata.normalize("NFC", text)


def _fold_case(text: str) -> str:
    return _normalize_text(text.casefold()).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def _parse_characters(vocabulary: Iterable[str] | None) -> list[str]:
    if isinstance(vocabulary, str):
        return list(dict.fromkeys(_normalize_text(vocabulary)))
    return list(dict.fromkeys(vocabulary or string.printable))


def _parse_words(vocabulary: str | os.PathLike[str] | Iterable[str]) -> list[str]:
    description = "The word list"
    if isinstance(vocabulary, str | os.PathLike):
        description = os.fspath(vocabulary)
        try:
            vocabulary = _read_vocabulary_file(vocabulary).decode("utf-8-sig").splitlines()
        except UnicodeDecodeError:
            raise T2RError(f"{description} is not UTF-8 text. Save it as UTF-8.") from None
    words = [_fold_case(word.strip()) for word in vocabulary]
    for line_number, word in enumerate(words, 1):
        if word and not _get_word_pattern().fullmatch(word):
            raise T2RError(f"{description}, line {line_number}: {word!r} is not one word.")
    if not any(words):
        raise T2RError(f"{description} contains no words.")
    return list(dict.fromkeys(filter(None, words)))


def _read_vocabulary_file(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise T2RError(f"The vocabulary {path} cannot be read: {error.strerror}.") from None


def _load_sentencepiece(model_bytes: bytes) -> "SentencePieceProcessor":
    sentencepiece = import_extra("sentencepiece", "sentencepiece", "A SentencePiece model")
    processor = sentencepiece.SentencePieceProcessor()
    try:
        processor.load_from_serialized_proto(model_bytes)
    except RuntimeError:
        raise T2RError("The vocabulary is not a SentencePiece .model file.") from None
    return processor
