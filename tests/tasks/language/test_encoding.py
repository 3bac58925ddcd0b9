"""Tokenising each distinct word once gives what the tokenizer gives the whole text."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from tensorprep.tasks.steps.chat.encoding import Encoder, Marked
from tensorprep.tasks.steps.chat.turns import Span
from tests.chats import tokenizer

PIECES = [
    *"ab1.'s\n\t\x1c\u0301é漢😀",
    " ",
    " ",
    "  ",
    "the",
    " cat",
    "<|im_end|>",
    "<|im_start|>",
    "1234",
]
RUNS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s+(?!\S)|\s+"
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
# Each changes SmolLM2's tokenizer, and says whether that one still treats its words alone.
KINDS = {
    "as it is": (True, {}),
    "composed": (True, {"normalizer": normalizers.NFC()}),
    "with a space before": (True, {"pre_tokenizer": pre_tokenizers.ByteLevel()}),
    "by a pattern": (
        True,
        {
            "pre_tokenizer": pre_tokenizers.Sequence(
                [pre_tokenizers.Split(Regex(RUNS), "isolated"), BYTES]
            )
        },
    ),
    "without words": (False, {"pre_tokenizer": BYTES}),
    "prepending": (False, {"normalizer": normalizers.Prepend(" ")}),
    "stripping": (False, {"added": AddedToken("the", rstrip=True)}),
    "a token of two words": (False, {"added": AddedToken("the cat")}),
}


@cache
def opened(kind):
    own = Tokenizer.from_str(tokenizer().backend_tokenizer.to_str())
    for name, value in KINDS[kind][1].items():
        own.add_tokens([value]) if name == "added" else setattr(own, name, value)
    return own, Encoder(own)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=30),
    st.integers(0, 99),
    st.integers(0, 99),
)
def test_the_tokens_and_the_labels_are_those_of_the_whole_text(kind, pieces, one, other):
    text, (own, encoder) = "".join(pieces), opened(kind)
    start, last = sorted([one % len(text), other % len(text)])
    ((tokens, (learnt,)),) = encoder([Marked(text, [Span(start, last + 1)])])
    whole = own.encode(text, add_special_tokens=False)
    assert (encoder.goes_by_words, tokens) == (KINDS[kind][0], whole.ids)
    inside = {n for n, (a, b) in enumerate(whole.offsets) if start < b and a <= last and a < b}
    blank = {
        n
        for n, (a, b) in enumerate(whole.offsets)
        if not text[a:b].strip() or text[a - 1 : a] == " "
    }
    assert inside <= {*range(*learnt)} <= inside | blank
