"""The command line of a benchmark that has several parts."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

NO_CACHE = {"limits": {"cache_bytes": 0}}


def run_parts(description: str | None, *parts: Callable[[Path, Path], T]) -> Iterator[T]:
    """Call each chosen part with the work folder and a scratch folder, and yield what it gives."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="|".join(by_name))
    parser.add_argument("--work", type=Path, default=Path("out"), help="keeps scenes and models")
    args = parser.parse_args()
    if unknown := set(args.parts) - by_name.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    for part in [by_name[name] for name in args.parts or by_name]:
        print(f"\n{part.__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            yield part(args.work.resolve(), Path(scratch))
