"""Give a version its id, so that one id never stands for two sets of a dataset's metadata."""

from dataclasses import replace

from tensorprep.flows.plan.graph import Graph
from tensorprep.storage.backend.files import stamp_of
from tensorprep.storage.format.pages import Paging, paging_of
from tensorprep.storage.format.version import Version
from tensorprep.storage.keys import digest


def identified(graph: Graph, version: Version) -> tuple[Version, Paging | None]:
    """Return the version with its id, and its pages.

    The id of a curated source covers its metadata. That of any other is what it was before
    metadata was kept, unless the dataset has had that id with other metadata.
    """
    job, meta, paging = graph.job, graph.scan.meta_digest, paging_of(version)

    def with_id(version: Version) -> tuple[Version, Paging | None]:
        pages = paging and replace(paging, version=version)
        return job.store.identified(version, pages), pages

    covering = replace(version, scanned=digest(["metadata", version.scanned, meta]))
    if meta and (job.source.is_curated or job.source.query):
        return with_id(covering)
    plain, latest = with_id(version), job.previous
    if latest is None or (latest.version == plain[0].id and not latest.has_other_meta(meta)):
        return plain
    # It keeps that id even once gc has dropped the version that had the plain one.
    may_be_same = latest.meta == meta and latest.summary["rows"] == len(version.rows)
    if may_be_same and (kept := with_id(covering))[0].id == latest.version:
        return kept
    runs = job.store.runs(job.name) if stamp_of(job.store.version_path(plain[0].id)) else ()
    is_taken = any(run.version == plain[0].id and run.has_other_meta(meta) for run in runs)
    return with_id(covering) if is_taken else plain
