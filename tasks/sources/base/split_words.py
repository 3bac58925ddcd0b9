"""Find the words train, val and test in the names of files, folders and arrays."""

import re

from tensorprep.storage.format.table import SPLITS

SPLIT_OF_WORD = {
    word: SPLITS.index(split)
    for split, words in {
        "train": ("train", "training"),
        "val": ("val", "valid", "validation", "dev"),
        "test": ("test", "testing", "t10k"),
    }.items()
    for word in words
}

_ANY = re.compile("|".join(SPLIT_OF_WORD), re.IGNORECASE)
# dev1 is more likely a device.
_JOINABLE = sorted(SPLIT_OF_WORD.keys() - {"dev", "t10k"}, reverse=True)
_JOINED = re.compile(
    rf"([xy]|train)?({'|'.join(_JOINABLE)})(set|data|dataset|images?|list|[xy])?(\d*)"
)
_CAMEL_CASE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")


def words_of(name: str) -> list[str]:
    """Return a name's words in lower case. One that holds a split's, as test1 does, is parted."""
    words: list[str] = []
    for word in re.findall(r"[^\W_]+", name):
        pieces = [piece.lower() for piece in _CAMEL_CASE.findall(word)]
        if joined := _JOINED.fullmatch(word.lower()):
            words += filter(None, joined.groups())
        elif word.isascii() and set(pieces).intersection(_JOINABLE):
            words += pieces
        else:
            words.append(word.lower())
    return words


def splits_in_name(name: str) -> set[int]:
    words = words_of(name) if _ANY.search(name) else ()
    return {SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD}


def split_in_name(name: str) -> int | None:
    """Return the split that an array or a file is named after, such as x_train or test.csv."""
    splits = splits_in_name(name)
    return splits.pop() if len(splits) == 1 else None


def other_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in words_of(name) if word not in SPLIT_OF_WORD)
