"""`python -m ingot.aitemplate script.py [arguments]` runs a script with the layer installed."""

import os
import runpy
import sys

from . import install


def main() -> None:
    del sys.argv[0]
    if not sys.argv or not os.path.isfile(sys.argv[0]):
        problem = f"'{sys.argv[0]}' is not a file\n" if sys.argv else ""
        sys.exit(f"{problem}usage: python -m ingot.aitemplate script.py [arguments]")
    install()
    # As under `python script.py`, the script's neighbours can be imported.
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    sys.path.insert(1, os.path.join(os.path.dirname(__file__), "_children"))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
