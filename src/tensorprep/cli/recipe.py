"""Give back the pipeline and the code that made a version."""

from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from tensorprep.errors import DamageError, UsageError, explained
from tensorprep.flows.execute.provenance import PAIRS, PYTHON
from tensorprep.hiding import HIDDEN
from tensorprep.tasks.core.settings import quoted

_MOST_INLINE = 100


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Quote text such as 1e3, which a pipeline file would read as a number."""
        if HIDDEN in data:  # with a tag, so that the file does not run until that is filled in
            return self.represent_scalar("!hidden", data)
        style = '"' if data[:1] in "+-.0123456789" or not data.isprintable() else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def represent_dict(self, data: Any) -> Any:
        if [*data] == [PYTHON]:  # with a tag, so that the file does not run until that is mended
            return self.represent_scalar("!given-in-python", data[PYTHON])
        return self.represent_mapping("tag:yaml.org,2002:map", data.get(PAIRS) or data)


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(dict, _Dumper.represent_dict)


def as_yaml(settings: dict[str, Any], most_excluded: int | None = None) -> str:
    excluded = settings.get("exclude", ()) if most_excluded else ()
    shown = settings | ({"exclude": excluded[:most_excluded]} if excluded else {})
    options: dict[str, Any] = {"default_flow_style": None, "allow_unicode": True, "width": 100}
    text: str = yaml.dump(shown, Dumper=_Dumper, sort_keys=False, **options)
    more = len(excluded[most_excluded:])
    return text + f"# {more:,} more rows are excluded; --save and --json have all.\n" * bool(more)


def save_recipe(found: dict[str, Any], folder: Path) -> list[str]:
    """Write the pipeline and the code of the version that `found` describes, and list the files.

    A file that exists and differs is never overwritten.
    """
    if not found["settings"]:
        raise UsageError("This version has no record of its pipeline. A new run makes one.")
    about = f"# It made {found['version']}, and lay in {quoted(found['folder'])}.\n"
    settings, others = dict(found["settings"]), dict(found["code"])
    if len(excluded := settings.get("exclude", ())) > _MOST_INLINE:
        settings["exclude"] = f"{found['name']}-excluded.txt"
        others[settings["exclude"]] = "".join(f"{name}\n" for name in excluded)
    texts = {f"{found['name']}.yaml": about + as_yaml(settings), **others}
    if any(PurePosixPath(name).is_absolute() or ".." in name.split("/") for name in texts):
        raise DamageError("The version names a file outside its own folder, so nothing is written.")
    files = {folder / name: text.encode(errors="surrogateescape") for name, text in texts.items()}
    with explained(f"write to {folder}"):
        for path in (p for p, content in files.items() if p.exists() and p.read_bytes() != content):
            raise UsageError(f"{path} exists already, and differs. Name a new folder.")
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    return [*map(str, files)]
