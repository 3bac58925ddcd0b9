"""The error for statistics that do not fit their rows, which may show before or during a run."""

from tensorprep.errors import UsageError


def width_error(step: str, given: int, width: int) -> UsageError:
    return UsageError(
        f"The step '{step}' has statistics for {given} channels or features, but its input has "
        f"{width}. Give {width} values each for mean and std, or use `stats: fit`."
    )
