"""The Prefect flow that cleans a store up."""

from typing import Annotated, Any

from prefect import artifacts, flow, get_run_logger
from pydantic import Field

from tensorprep.flows.cleanup import clean_up, cleanup_lines
from tensorprep.flows.explain.markdown import literal
from tensorprep.flows.prefect_flow import AbsolutePath, as_deployment
from tensorprep.storage.upkeep.gc import DEFAULT_GRACE, DEFAULT_KEEP
from tensorprep.tasks.core.settings import DURATION_PATTERN


@flow(name="tensorprep-gc", flow_run_name="clean up the store", persist_result=False)
def gc(
    store: AbsolutePath,
    keep: Annotated[int, Field(ge=0)] = DEFAULT_KEEP,
    grace: Annotated[str, Field(pattern=DURATION_PATTERN)] = DEFAULT_GRACE,
    dry_run: bool = False,
) -> Any:
    """Drop old versions, merge small artifacts, and remove what nothing needs.

    Args:
        store: The absolute path of the store.
        keep: How many of each dataset's newest versions to keep, besides the tagged ones.
        grace: Files younger than this stay, such as 30m or 2d.
        dry_run: Only say what would be done.
    """
    return as_deployment(lambda: _clean_up(store, keep, grace, dry_run))


def _clean_up(store: str, keep: int, grace: str, dry_run: bool) -> object:
    done = clean_up(store, keep, grace, dry_run)
    lines = cleanup_lines(done)
    get_run_logger().info("%s", " ".join(lines))
    artifacts.create_markdown_artifact("\n\n".join(map(literal, lines)), key="tensorprep-gc")
    return done
