"""Lines for a person to read."""

import sys
from typing import TextIO


def say(line: str, file: TextIO | None = None) -> None:
    """Print one line. File names and a server's words in it must not steer the terminal."""
    file = file or sys.stdout
    printable = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
    encoding = file.encoding or "utf-8"
    print(printable.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)
