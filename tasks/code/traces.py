"""Turn the files that the user's code opens into a trace: what a row's value depends on.

A trace maps each entry, such as `file:gains/7.txt`, to a hash of what it held.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any, Literal

from tensorprep.errors import SourceChangedError, UsageError
from tensorprep.hiding import holds_credential, is_credential
from tensorprep.storage.backend.files import Stamp, is_settled
from tensorprep.storage.index.memo import hash_file
from tensorprep.storage.index.traces import UNCHANGED, Trace, link_to
from tensorprep.storage.keys import digest
from tensorprep.tasks.code.opened_files import Activity, Opening, Use, recorded, stamp_at
from tensorprep.tasks.core.runtime.imports import watch

_ABSENT = "absent"
_BESIDE = "<module>"  # stands for the folder of the step's module, which may move
_MOST_LISTED = 16  # more held files go into a trace of their own, to which rows link
_KEY_FILE = re.compile(
    r"(?i)(^|[/._-])(api_?)?(key|token|secret|password)(\.txt)?$|(^|/)\.env(\.\w+)?$|\.env$"
)
_LARGEST_KEY_FILE = 2**16
_UNLISTED = {"__pycache__", ".tensorprep", ".DS_Store"}


@dataclass
class Site:
    """A place in the user's code that opens files.

    Running the same rows twice shows its role: whether it reads, caches or writes them.
    """

    owner: object  # kept alive, so that no other object gets its id
    step: str  # the first step that opened a file there
    # It reads them for each row, or holds them in memory for later rows, or has just made them.
    role: Literal["unknown", "read", "held", "output"] = "unknown"
    held: dict[tuple[str, Use], str] = field(default_factory=dict)  # with their hashes


# These last as long as the process, as the code's own caches do.
_sites: dict[int, dict[object, Site]] = defaultdict(dict)  # by the id of their owner
_outputs: dict[str, set[str]] = defaultdict(set)  # by step


@dataclass(frozen=True)
class Surroundings:
    """What tracing needs to know of a step: its functions, its declared files and its folder."""

    step: str
    owners: list[Any]  # what was given as the step, and the code of each function that it reaches
    declared: list[Path]  # the step's key covers these already
    named: list[str]  # data files that the code names, and may open where Python cannot see it
    beside: Path
    is_movable: bool  # it finds files through `__file__`
    fills_caches: bool  # as an earlier run in this process has shown

    def state_of(self, entry: str, hash_of: Callable[[str], bytes] | None = None) -> str:
        """Return a hash of what an entry of a trace holds now."""
        use, _, path = entry.partition(":")
        if path.startswith(_BESIDE):
            path = f"{self.beside}{path.removeprefix(_BESIDE)}"
        try:
            if use == "exists":
                return "present" if stamp_at(path) else _ABSENT
            if use == "folder":
                return digest(sorted({*os.listdir(path)} - _UNLISTED))
            if _KEY_FILE.search(path) and os.path.getsize(path) < _LARGEST_KEY_FILE:
                return _hash_without_keys(Path(path))
            return (hash_of or _hash)(path).hex()
        except (OSError, ValueError):
            return _ABSENT

    def holds(self, trace: Trace) -> bool:
        return all(self.state_of(entry) == state for entry, state in trace.items())

    def trace_of(self, openings: Iterable[Opening], written: set[str]) -> Trace:
        """Return the present state of what was opened, apart from outputs."""
        read = (o for o in openings if os.path.abspath(o.path) not in written)
        entries = (self.entry_of(o.path, o.use) for o in read)
        return {entry: self.state_of(entry) for entry in entries}

    def entry_of(self, path: str, use: Use = "file") -> str:
        if self.is_movable and Path(path).is_relative_to(self.beside):
            path = f"{_BESIDE}/{Path(path).relative_to(self.beside)}"
        return f"{use}:{path}"

    def sites(self) -> Iterator[Site]:
        """Yield the places where the step's functions open files, even if another step got there.

        Steps may share a function, and so its cache.
        """
        return (site for owner in self.owners for site in _sites.get(id(owner), {}).values())

    def outdated(self, site: Site) -> list[str]:
        """Return the files held at a site that have changed since they were read."""
        held = site.held.items()
        return [at[0] for at, state in held if self.state_of(self.entry_of(*at)) != state]


class Tracer:
    """Works out the traces of one task's calls. With `links`, long lists of files are shared."""

    def __init__(self, around: Surroundings, *, links: bool) -> None:
        self._around, self._outputs, self._links = around, _outputs[around.step], links
        self._declared = [path.resolve() for path in around.declared]
        self._owners = {id(owner) for owner in around.owners}
        self._named = {path: seen for path in around.named if (seen := stamp_at(path))}
        self._held: Trace | None = None  # what all further rows depend on
        self._made_from: Trace = {}  # the files that the step's object was made from
        self.linked: list[Trace] = []  # those to which other traces link

    def note(self, activity: Activity) -> None:
        """Take in what one call of the code did. Until more is known, its files count as held."""
        self._outputs |= activity.written
        if activity.held.items() - self._made_from.items():
            self._made_from, self._held = self._made_from | activity.held, None
        activity.openings[:] = (o for o in activity.openings if self._counts(o.path))
        for opening in activity.openings:
            if self._named and opening.use == "file":  # Python opens it, so it needs no guess
                whole = os.path.abspath(opening.path)
                self._named = {p: s for p, s in self._named.items() if os.path.abspath(p) != whole}
            if (site := self._site(opening)).role in ("unknown", "held"):
                entry = self._around.entry_of(opening.path, opening.use)
                site.held[opening.path, opening.use] = state = self._around.state_of(entry)
                if self._held is not None:
                    self._held[entry] = state

    def is_unclear(self, activity: Activity) -> bool:
        """Whether the code has opened a file at a place whose role is not yet known."""
        return any(self._site(opening).role == "unknown" for opening in activity.openings)

    def learn(self, first: Activity, again: Activity, *, is_telling: bool) -> None:
        """Settle the roles of the places in `first`, by what the same rows opened `again`.

        Only one row that succeeds `is_telling` of a place that reads for each row: a cache keeps
        no failure, and may be too small for a batch.
        """
        for opening in {self._place(opening): opening for opening in first.openings}.values():
            if (site := self._site(opening)).role != "unknown":
                continue
            place = self._place(opening)
            was, now = ({o for o in a.openings if self._place(o) == place} for a in (first, again))
            later = {o for o in again.openings if o.site == opening.site} - was
            if any(new.seen and not is_settled(new.seen) for new in later):
                site.role = "output"
            elif not was <= now:
                site.role = "held"
                watch(Path(path).absolute() for path, _ in site.held)
            elif is_telling:
                site.role = "read"
            if site.role in ("read", "output"):
                site.held.clear()
                self._held = None

    def let_go(self, activity: Activity) -> None:
        """Stop counting files of unknown role as held, since a rejected row caches nothing."""
        for opening in activity.openings:
            if (site := self._site(opening)).role == "unknown":
                site.held.pop((opening.path, opening.use), None)
                self._held = None

    def read_in(self, activity: Activity) -> Trace:
        """Return the trace of the files that one call has read for its own rows."""
        trace = {}
        for opening in activity.openings:
            if self._site(opening).role == "read" and self._counts(opening.path):
                entry = self._around.entry_of(opening.path, opening.use)
                trace[entry] = self._around.state_of(entry)
                if opening.use == "file" and stamp_at(opening.path) != opening.seen:
                    raise SourceChangedError(
                        f"{opening.path} was changed while the step '{self._around.step}' read it."
                    )
        return trace

    def common(self) -> Trace:
        """Return the trace that all rows so far share: files in memory, and those opened unseen."""
        if self._held is None:
            self._held = self._all_held()
        if self._links and len(self._held) > _MOST_LISTED:
            self.linked.append(self._held)
            self._held = {link_to(self._held): UNCHANGED}
        for path, seen in self._named.items():
            if stamp_at(path) != seen:
                self._outputs.add(os.path.abspath(path))
        named = map(self._around.entry_of, filter(self._counts, self._named))
        return self._held | {entry: self._around.state_of(entry) for entry in named}

    def _all_held(self) -> Trace:
        around, trace = self._around, dict(self._made_from)
        for site in around.sites():
            if outdated := [*filter(self._counts, around.outdated(site))]:
                if site.step != around.step and not around.fills_caches:
                    continue  # it shares a function with that step, but not its cache
                raise self._still_held(outdated[0])
            trace |= {around.entry_of(*at): s for at, s in site.held.items() if self._counts(at[0])}
        return trace

    def _still_held(self, path: str) -> UsageError:
        return UsageError(
            f"{path} has changed, but the step '{self._around.step}' still holds what it read from "
            "it earlier. Empty that cache, or start Python again."
        )

    def _counts(self, path: str) -> bool:
        if os.path.abspath(path) in self._outputs:
            return False
        whole = Path(path).resolve() if self._declared else PurePath()
        return not any(map(whole.is_relative_to, self._declared))

    def _site(self, opening: Opening) -> Site:
        owner = opening.owner if id(opening.owner) in self._owners else self._around.owners[0]
        return _sites[id(owner)].setdefault(self._place(opening), Site(owner, self._around.step))

    @staticmethod
    def _place(opening: Opening) -> object:
        """Identify a site by its calls and by whether the file existed.

        Code may cache a file that it found, and yet ask again for one that was missing.
        """
        return opening.site, opening.seen is None


class CallTracer(Tracer):
    """Works out the traces of an external step's calls, which overlap and cannot be repeated.

    A call that does not pass a place where others opened files may use what those read. So it
    depends on those files too, unless they are so many that each row must have its own.
    """

    def __init__(self, around: Surroundings) -> None:
        super().__init__(around, links=False)
        self._in_flight: dict[Activity, int] = {}  # with the number of its openings seen so far
        for site in (site for site in around.sites() if site.role == "held"):
            for path in around.outdated(site):
                raise self._still_held(path)

    @contextmanager
    def call(self) -> Iterator[Activity]:
        activity = Activity(state_of=lambda o: self._state_of(o) if self._counts(o.path) else None)
        self._in_flight[activity] = 0
        try:
            with recorded(activity):
                yield activity
        finally:
            self._note_openings()
            del self._in_flight[activity]

    def trace_of(self, activity: Activity) -> Trace:
        """Return what the answer of a finished call depends on."""
        around, own = self._around, [o for o in activity.openings if self._counts(o.path)]
        read = {around.entry_of(o.path, o.use): self._state_of(o) for o in own}
        entries = [*map(around.entry_of, filter(self._counts, self._named))]
        trace, passed = Trace(activity.held), {id(self._site(opening)) for opening in own}
        for site in (site for site in around.sites() if site.held and id(site) not in passed):
            site.role = "held"
            watch(Path(path).absolute() for path, _ in site.held)
            for path in around.outdated(site):
                raise self._still_held(path)
            entries += (around.entry_of(*at) for at in site.held if self._counts(at[0]))
        return trace | {entry: around.state_of(entry) for entry in entries} | read

    def _note_openings(self) -> None:
        """Take in all calls' openings, since one in flight may have filled a cache for others."""
        for activity, seen in self._in_flight.items():
            self._outputs |= activity.written
            new = activity.openings[seen:]
            self._in_flight[activity] += len(new)
            for opening in (opening for opening in new if self._counts(opening.path)):
                if (site := self._site(opening)).role != "read":
                    site.held[opening.path, opening.use] = self._state_of(opening)
                if len(site.held) > _MOST_LISTED:
                    site.role = "read"
                    site.held.clear()

    def _state_of(self, opening: Opening) -> str:
        """Return what a file held when it was opened, since it may be edited during the call."""
        around = self._around
        return opening.state or around.state_of(around.entry_of(opening.path, opening.use))

    @staticmethod
    def _place(opening: Opening) -> object:
        return opening.site


def _hash_without_keys(path: Path) -> str:
    """Hash a file that may hold a bare key or NAME=value lines, apart from its credentials."""
    text = path.read_bytes().decode("latin-1")
    if len(text.split()) == 1 and is_credential(path.name.removesuffix(".txt"), text.strip()):
        return digest(None)
    lines = text.split("\n")
    return digest([line for line in lines if not holds_credential(line[: line.find("=") + 1])])


def _hash(path: str) -> bytes:
    seen = stamp_at(path)
    return _remembered_hash(path, seen) if seen and is_settled(seen) else hash_file(path)


@lru_cache(2**16)
def _remembered_hash(path: str, _seen: Stamp) -> bytes:
    return hash_file(path)
