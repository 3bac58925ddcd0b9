"""The names under which steps give tokens and their labels, as transformers has them."""

from collections.abc import Collection

from tensorprep.errors import UsageError

IGNORED = -100  # a label that torch's and transformers' losses pass over
TOKENS, LABELS = "input_ids", "labels"
PAIR = ("chosen_", "rejected_")  # the prefixes of a preference pair's outputs


def sides_of(outputs: Collection[str]) -> list[str]:
    """Return each prefix under which these outputs have tokens with labels, which may be ""."""
    return [side for side in ("", *PAIR) if side + TOKENS in outputs and side + LABELS in outputs]


def are_labelled(name: str, names: Collection[str]) -> bool:
    """Return whether the column with that name has tokens whose labels are in another of these."""
    return name.endswith(TOKENS) and name.removesuffix(TOKENS) + LABELS in names


def are_labels(name: str, names: Collection[str]) -> bool:
    """Return whether the column with that name labels the tokens in another of these columns."""
    return name.endswith(LABELS) and name.removesuffix(LABELS) + TOKENS in names


def not_tokens(step: str) -> UsageError:
    """Return the error for a step that scores tokens and is given something else."""
    return UsageError(
        f"The step '{step}' scores tokens. Give it a whole `chat` or `tokenise` step as `input:`."
    )
