import io
import json

import numpy as np
import pytest
import sentencepiece

from t2r.errors import T2RError
from t2r.text import Tokenizer


@pytest.mark.parametrize(
    ("arguments", "text", "expected"),
    [
        ((), "aé", (100, 198, 172, 1)),
        ((), "", (1,)),
        (("words", ["उठाओ"]), "कप उठाओ", (2, 3, 1)),
        (("characters", "abé"), "be\N{COMBINING ACUTE ACCENT}x", (4, 5, 2, 1)),
        (("words", ["pick", "the", "Cup", "."]), "Pick  the red cup.", (3, 4, 2, 5, 6, 1)),
        (("words", ["don't"]), "Don\N{RIGHT SINGLE QUOTATION MARK}t", (3, 1)),
    ],
)
def test_encode_matches_expected_tokens_after_json_round_trip(arguments, text, expected):
    tokenizer = Tokenizer(*arguments)
    tokenizer_copy = Tokenizer.from_json(json.loads(json.dumps(tokenizer.to_json())))
    assert tokenizer.encode(text) == tokenizer_copy.encode(text.encode()) == expected


def test_vocabulary_file_may_have_bom_blank_lines_and_duplicates(tmp_path):
    path = tmp_path / "words.txt"
    path.write_bytes("Pick \r\n\r\ncup\r\npick".encode("utf-8-sig"))
    tokenizer = Tokenizer("words", path)
    assert tokenizer.encode("pick cup") == (3, 4, 1)
    assert tokenizer.size == 5


def test_vocabulary_file_rejects_line_with_two_words(tmp_path):
    path = tmp_path / "words.txt"
    path.write_text("pick 120\n")
    with pytest.raises(T2RError, match="line 1.*'pick 120'"):
        Tokenizer("words", path)


def test_sentencepiece_tokens_match_library(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["pick the cup", "push the block"] * 5),
        model_writer=model,
        vocab_size=18,
        minloglevel=2,
    )
    (tmp_path / "a.model").write_bytes(model.getvalue())
    tokenizer = Tokenizer.from_json(Tokenizer("sentencepiece", tmp_path / "a.model").to_json())
    piece_ids = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(
        "the cupZ"
    )
    assert tokenizer.encode("the cupZ") == (*(piece_id + 3 for piece_id in piece_ids[:-1]), 2, 1)


def test_sentencepiece_rejects_invalid_model():
    with pytest.raises(T2RError, match="SentencePiece"):
        Tokenizer("sentencepiece", b"pick\ncup\n")


def test_encode_batch_rejects_long_text_without_clipping():
    with pytest.raises(T2RError, match="'abcd'.* 5 tokens.* 4"):
        Tokenizer().encode_batch(np.array(["abcd"], object), 4)
