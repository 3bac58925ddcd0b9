"""Put the members of a source's archives into its listing."""

from collections.abc import Sequence

from tensorprep.errors import explained
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import FileMemo
from tensorprep.tasks.core.files.listing import File, named
from tensorprep.tasks.core.files.opening import SUFFIX, archive_at, member_status
from tensorprep.tasks.core.files.walk import Listing, distinct_texts, is_hidden
from tensorprep.tasks.core.remarks import HIDDEN
from tensorprep.tasks.sources import custom
from tensorprep.tasks.sources.arrays import cifar
from tensorprep.tasks.sources.base.spec import SourceSpec


def archives_among(files: Sequence[File]) -> list[File]:
    """Less those that a reader takes whole."""
    taken = tuple(suffix for _, suffixes in custom.registered.values() for suffix in suffixes)
    found = named(files, SUFFIX.search)
    return [file for file in found if not (cifar.claims(file) or file.id.lower().endswith(taken))]


def list_members(listing: Listing, archives: list[File], source: SourceSpec, index: Index) -> None:
    """Their ids start with the archive's, unless that is the source itself."""
    with (
        explained(f"read {source.path}"),
        FileMemo(index, "members", source.path, _members) as memo,
    ):
        listed = {archive: memo(archive.path, archive.status) for archive in archives}
    opened, inside = set(), []
    for archive, members in listed.items():
        if "[Content_Types].xml" in members or any(n.endswith("/data.pkl") for n in members):
            continue  # a workbook, or a file of torch.save
        opened.add(archive.id)
        prefix, hidden = f"{archive.id}/" * source.path.is_dir(), set()
        for name, text in distinct_texts([*members]).items():
            (size, problem), parts = members[name], text.split("/")
            if depth := next((at for at, part in enumerate(parts, 1) if is_hidden(part)), 0):
                hidden.add(prefix + "/".join(parts[:depth]))  # a folder counts once
            elif problem:
                listing.rejected.append((prefix + text, problem))
            else:
                status = member_status(archive.status, size)
                inside.append(File(prefix + text, f"{archive.path}/{name}", status))
        listing.pass_over(HIDDEN, sorted(hidden))
    listing.files = sorted([file for file in listing.files if file.id not in opened] + inside)


def _members(path: str) -> dict[str, tuple[int, str | None]]:
    archive = archive_at(path)
    return {name: (size, archive.problem(name)) for name, size in archive.sizes.items()}
