import argparse
import compileall
import os
import platform
import tempfile
from contextlib import chdir
from importlib import import_module
from pathlib import Path

SUITES = (
    "photos",
    "models",
    "precision",
    "table",
    "curation",
    "loaders",
    "drawn",
    "search",
    "scale",
    "rows",
    "texts",
    "chat",
    "near_copies",
    "media",
    "increments",
    "own_steps",
    "device",
)
DATA_OF = {
    "photos": "photos",
    "models": "photos",
    "precision": "photos",
    "texts": "texts",
    "chat": "texts",
    "near_copies": "texts",
    "media": "media",
    "drawn": "media",
}
NO_TELEMETRY = {
    "COCOINDEX_DISABLE_USAGE_TRACKING": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("suites", nargs="*", help=f"Of {', '.join(SUITES)}; by default all.")
    parser.add_argument("--photos", type=lambda p: Path(p).resolve(), help="Class folders.")
    parser.add_argument(
        "--texts", type=lambda p: Path(p).resolve(), help="Has speeches/ and banking77/."
    )
    parser.add_argument(
        "--media",
        type=lambda p: Path(p).resolve(),
        help="Has audio/, video/, annotated/, tables/weather/ and volumes/.",
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}")
    for name in [name for name in os.environ if name.startswith(("PREFECT_", "TENSORPREP_"))]:
        del os.environ[name]
    # pip has done this for the peers, and Python may be set to write no bytecode itself.
    for package in ("src/tensorprep", "flows", "tasks", "storage"):
        compileall.compile_dir(Path(__file__).parent.parent / package, quiet=1)
    print(f"{platform.machine()}, {os.cpu_count()} cores, medians of {options.rounds}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(NO_TELEMETRY, PREFECT_HOME=f"{scratch}/prefect")
        os.environ["TENSORPREP_CACHE"] = f"{scratch}/cache"
        for name in options.suites or SUITES:
            if name in DATA_OF and not getattr(options, DATA_OF[name]):
                print(f"\nSkipping {name}: name its data with --{DATA_OF[name]}.")
                continue
            suite = import_module(f"benchmarks.{name}")
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                suite.main(options)


if __name__ == "__main__":
    main()
