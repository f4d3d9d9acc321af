"""The `tracker` command, and `python -m tracker`."""

import gc

_YOUNG_OBJECTS = 200_000


def main() -> None:
    gc.set_threshold(_YOUNG_OBJECTS)  # Imports make no garbage, and by default a tenth of the start goes to seeking it.
    from tracker import cli

    cli.main()


if __name__ == "__main__":
    main()
