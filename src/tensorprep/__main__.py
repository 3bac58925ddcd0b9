"""The start of the command's process."""

import atexit
import gc
import os


def main() -> None:
    # Imports make lasting objects, a million with torch and Prefect, which need no collecting.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)

    # Else pydantic reads the entry points of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    from tensorprep import cli

    cli.main()


if __name__ == "__main__":
    main()
