"""Tell masks from volumes by the words in their paths, and pair them up.

`imagesTr/a_0000.nii.gz` goes with `labelsTr/a.nii.gz`, and `7/t1.nii` with `7/seg.nii`.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from tensorprep.errors import some
from tensorprep.storage.format.table import TEST, TRAIN, VAL
from tensorprep.tasks.core.files.listing import stem_of
from tensorprep.tasks.core.remarks import Remarks, UnclearError
from tensorprep.tasks.sources.volumes.reader import is_nifti

_MASK = r"labels?|masks?|d?segs?|segmentations?|gt|truths?|annotations?"
_IMAGE = r"images?|imgs?|imaging|volumes?|scans?|dicoms?"
_FINDING = re.compile(r"tumou?rs?|lesions?|rois?|organs?")  # no channel, and perhaps a second mask
_SPLITS = {"tr": TRAIN, "va": VAL, "val": VAL, "ts": TEST}  # as in imagesTr
_ROLE = re.compile(rf"(?:(?P<mask>{_MASK})|{_IMAGE})(?P<split>{'|'.join(_SPLITS)})?")

Key = tuple[str, ...]


@dataclass
class Pairs(Remarks):
    """For each case, under the id of its first volume: its volumes as channels, and its mask."""

    channels: dict[str, list[str]] = field(default_factory=dict)
    masks: dict[str, str] = field(default_factory=dict)


def masks_among(names: Iterable[str]) -> list[str]:
    """Return the NIfTI files whose paths call them masks, unless that holds for all files."""
    names = [*names]
    masks = [n for n in names if is_nifti(n) and any(r and r["mask"] for r in _roles(n))]
    return masks if len(masks) < len(names) else []


def is_role(name: str) -> bool:
    """Whether a folder's name only says what kind of file it holds, as imagesTr does."""
    return all(_roles(name))


def split_of(name: str) -> int | None:
    """Return the split that a folder such as imagesTs gives to a file."""
    return next((_SPLITS[role["split"]] for role in _roles(name) if role and role["split"]), None)


def pair_up(volumes: dict[str, str], masks: list[str]) -> Pairs:
    """Pair masks with volumes, which are given as each one's id and the path to go by."""
    by_key, cases = defaultdict[Key, list[str]](list), defaultdict[Key, dict[str, str]](dict)
    for mask in masks:
        by_key[_key(mask)].append(mask)
    pairs, bare = Pairs(), []
    for name, path in volumes.items():
        case, channel = _case_and_channel(path, by_key)
        if case not in by_key or (channel and not is_nifti(name)):
            bare.append(name)
        elif channel in cases[case] or len(by_key[case]) > 1 or _FINDING.fullmatch(channel):
            raise _unclear([name, *cases[case].values()], by_key[case])
        else:
            cases[case][channel] = name
    if not cases:
        raise _unclear([*volumes], masks)
    usual = Counter(tuple(sorted(case)) for case in cases.values()).most_common(1)[0][0]
    for key, files in cases.items():
        first, *others = names = [files[channel] for channel in sorted(files)]
        pairs.used.update(others, by_key[key])
        if tuple(sorted(files)) == usual:
            pairs.channels[first], pairs.masks[first] = names, by_key[key][0]
        else:
            reason = f"it has the channels {sorted(files)}, and the others have {[*usual]}"
            pairs.rejected.append((first, reason))
    if len(usual) > 1:
        pairs.notes.append(f"A row's files are its channels, in this order: {some(usual, 12)}.")
    _account_for_bare(pairs, bare)
    pairs.pass_over("paired with no row", (mask for mask in masks if mask not in pairs.used))
    return pairs


def _case_and_channel(path: str, cases: Container[Key]) -> tuple[Key, str]:
    """Return a volume's case, and the last word of its name if that is a channel: 0000 or t1ce."""
    last = re.search(r"[^\W_]*$", plain := _without_suffix(path))
    assert last
    if _bids_key(path) or _key(path) not in cases:
        return _bids_key(path) or _key(plain[: last.start()]), last[0].casefold()
    return _key(path), ""


def _account_for_bare(pairs: Pairs, bare: list[str]) -> None:
    """Pass over a held-out folder without any masks, such as imagesTs, and reject the rest."""
    paired = {part for name in pairs.masks for part in name.split("/")[:-1]}
    for name in bare:
        folders = {*name.split("/")[:-1]} - paired
        if any(split_of(folder) == TEST or "test" in folder.lower() for folder in folders):
            pairs.pass_over("test volumes without masks", [name])
        else:
            pairs.rejected.append((name, "it has no mask"))


def _unclear(volumes: list[str], masks: list[str]) -> UnclearError:
    def wildcards(name: str) -> str:
        return re.sub(r"\d+", "*", name) if re.search(r"\d", name) else f"*{name}"

    fields = {"scan": wildcards(volumes[0]), "mask": wildcards(masks[0])}
    readings = {
        "They are masks. Correct these wildcards until they pair up.": {"fields": fields},
        "They are volumes like the others.": {"fields": {"scan": "**/*.nii*"}},
    }
    evidence = (
        f"By their names, {some(masks, 2)} may be masks, but they do not pair one to one with "
        f"{some(volumes, 2)}."
    )
    return UnclearError((evidence, readings))


def _without_suffix(path: str) -> str:
    return posixpath.join(posixpath.dirname(path), stem_of(path)) if is_nifti(path) else path


def _words(path: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", _without_suffix(path).casefold())


def _roles(path: str) -> list[re.Match[str] | None]:
    return [*map(_ROLE.fullmatch, _words(path))]


def _key(path: str) -> Key:
    """Return the words of a path, without those that say whether it is a mask."""
    pairs = zip(_words(path), _roles(path), strict=True)
    plain = (role["split"] if role else word for word, role in pairs)
    return _bids_key(path) or tuple(filter(None, plain))


def _bids_key(path: str) -> Key:
    """Return the subject, session and run in a name of BIDS', whose masks may lie anywhere."""
    parts = posixpath.basename(_without_suffix(path)).split("_")
    is_bids = len(parts) > 1 and parts[0].startswith("sub-")
    return tuple(part for part in parts if is_bids and part.startswith(("sub-", "ses-", "run-")))
