"""Read the names of files, folders and arrays: the splits in them, and wildcards for them."""

import difflib
import re
import unicodedata
from collections.abc import Iterable

from tensorprep.errors import suggest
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

_TOKEN = re.compile(r"(\*\*/|\*\*|\*|\?|\{[^{}]*\})")
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
# All the words before a number, as in great_dane_12.jpg; else as little as fits.
_TEXT = r"[^/\d]+|[^/]+?"
_FIELDS = {"label": _TEXT, "group": _TEXT, "split": "|".join(sorted(SPLIT_OF_WORD, reverse=True))}
_NEARLY = 0.8  # as {lable} is to {label}
_ANY_FOLDERS = "(?:[^/]*/)*?"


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


def path_pattern(pattern: str) -> re.Pattern[str]:
    """Return a regular expression for whole paths that end as the `pattern:` says."""
    names = re.findall(r"\{([^{}]*)\}", pattern)
    for name in names:
        is_mistyped = difflib.get_close_matches(name.lower(), _FIELDS, cutoff=_NEARLY)
        if name not in _FIELDS and (is_mistyped or not name.isidentifier()):
            raise ValueError(f"has an unknown part {{{name}}}. {suggest(name, _FIELDS)}")
        if names.count(name) > 1:
            raise ValueError(f"has {{{name}}} twice. Write * for one of them.")
    fields = {f"{{{name}}}": f"(?P<{name}>{_FIELDS.get(name, _TEXT)})" for name in names}
    return re.compile(_ANY_FOLDERS + _translated(pattern, _WILDCARDS | fields), re.I | re.S)


def captured_names(pattern: str | None) -> list[str]:
    """Return the parts of a `pattern:` that become metadata."""
    names = path_pattern(pattern).groupindex if pattern else ()
    return [name for name in names if name not in ("label", "split")]


def ignore_pattern(globs: Iterable[str]) -> re.Pattern[str]:
    """Return what `ignore:` matches: all in a folder that it names, and a bare name anywhere."""
    choices = [
        ("" if "/" in glob.rstrip("/") else _ANY_FOLDERS) + _translated(glob, _WILDCARDS)
        for glob in globs
    ]
    return re.compile(f"(?:{'|'.join(choices)})(?:/.*)?", re.I | re.S)


def field_pattern(glob: str) -> re.Pattern[str]:
    """Return a pattern with a group for each wildcard but `{jpg,png}` and a last `.*`."""
    meanings = {token: f"({meaning})" for token, meaning in _WILDCARDS.items()}
    for choices in re.findall(r"\{[^{}]*\}", glob):
        words = (re.escape(word.strip()) for word in choices[1:-1].split(","))
        meanings[choices] = f"(?:{'|'.join(words)})"
    suffix = r"\.[^./]+" * glob.endswith(".*")
    return re.compile(_translated(glob.removesuffix(".*"), meanings) + suffix, re.I | re.S)


def literal_length(glob: str) -> int:
    """Return how many characters of a path the wildcards spell out."""
    return len(_TOKEN.sub(lambda token: token[0].strip("*?{}/").split(",")[0], glob))


def _translated(glob: str, meanings: dict[str, str]) -> str:
    glob = unicodedata.normalize("NFC", glob).replace("\\", "/").removeprefix("./").strip("/")
    return "".join(meanings.get(token) or re.escape(token) for token in _TOKEN.split(glob))
