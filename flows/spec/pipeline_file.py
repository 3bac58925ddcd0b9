"""Read a pipeline file, without YAML's surprises."""

import re
from pathlib import Path
from typing import Any

import yaml

from tensorprep.errors import UsageError, explained
from tensorprep.flows.spec.pipeline import Pipeline

MAX_BYTES = 256 * 2**10
MAX_DEPTH = 20
MAX_VALUES = 50_000  # with aliases written out


class _Loader(yaml.SafeLoader):
    """Reads values as YAML 1.2 does: `no`, `007` and `2024-01-31` are text, `1e-3` a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                problem = (
                    f"the key '{key.value}' appears twice" if key.id == "scalar" else "bad key"
                )
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]{0,30})",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*|(?=[eE]))|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None
    )


def read_pipeline(path: Path) -> Pipeline:
    if not path.is_file():
        raise UsageError(f"There is no pipeline file {path}. Write one with `tensorprep init`.")
    with explained(f"read {path}"), path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    try:
        settings = _parse(content)
        if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
            raise UsageError("it must hold keys such as `source: photos/`. See `tensorprep init`.")
        return Pipeline(**settings).located_in(path.resolve().parent)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _parse(content: bytes) -> Any:
    if len(content) > MAX_BYTES:
        raise UsageError(f"it is larger than {MAX_BYTES // 2**10} KiB, the limit for a pipeline.")
    try:
        _check_extent(content)
        return yaml.load(content, _Loader)
    except yaml.reader.ReaderError as error:
        raise UsageError(f"byte {error.position} is not text. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        hint = "Indent with spaces." if "\\t" in str(error.problem) else "Correct the YAML there."
        raise UsageError(f"line {line}: {error.problem}. {hint}") from None
    except (ValueError, KeyError, AttributeError) as error:  # such as `!!int abc`
        raise UsageError(f"a tagged value is not valid ({error}). Remove its tag.") from None


def _check_extent(content: bytes) -> None:
    """Refuse a deep or self-multiplying document before it is built, which could take for ever."""
    count = 0
    open_collections: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(content, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, count))
            sizes[event.anchor] = MAX_VALUES  # an alias from inside itself never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_DEPTH or count > MAX_VALUES:
            raise UsageError(
                f"it is nested over {MAX_DEPTH} deep, or has over {MAX_VALUES:,} values with its "
                "aliases written out. Simplify it."
            )
