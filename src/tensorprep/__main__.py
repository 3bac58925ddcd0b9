"""The start of the command's process."""

import atexit
import gc


def main() -> None:
    # Imports make lasting objects, a million with torch and Prefect, which need no collecting.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)

    from tensorprep import cli

    cli.main()


if __name__ == "__main__":
    main()
