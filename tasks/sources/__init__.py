"""Look at a source, whatever its kind."""

from tensorprep.errors import UsageError, counted
from tensorprep.storage.index import Index
from tensorprep.tasks.sources.images import scan_images
from tensorprep.tasks.sources.scan import Scan
from tensorprep.tasks.sources.spec import SourceSpec
from tensorprep.tasks.sources.walk import walk


def scan_source(source: SourceSpec, index: Index) -> Scan:
    if not source.path.exists():
        raise UsageError(f"The source {source.path} does not exist. Check the path.")
    scan = scan_images(source, walk(source.path), index)
    if not scan.ids and not scan.rejected:
        others = f", only {counted(scan.ignored, 'other file')}" if scan.ignored else ""
        raise UsageError(
            f"The source {source.path} holds no data that tensorprep reads{others}. "
            "Point it at a folder of images."
        )
    return scan
