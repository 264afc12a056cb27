"""A user's inputs as `Source` messages, and the files that must travel with them."""

import os
from pathlib import Path

from swath.access import is_url
from swath.errors import NotFoundError
from swath.v1.raster_pb2 import Source


def pack(item: str | os.PathLike[str] | bytes, uploads: list[Path] | None, scratch: Path) -> Source:
    """Describe one input. Files that a server needs are appended to `uploads`, unless it is None."""
    if isinstance(item, bytes):
        return Source(content=item)
    location = os.fspath(item)
    if is_url(location):
        return Source(url=location)
    path = Path(location).absolute()
    if not path.exists():
        raise NotFoundError(f"{location!r} does not exist")
    if uploads is None:
        return Source(path=str(path))
    uploads.append(path)
    return Source(upload=len(uploads) - 1, name=f"{path.parent.name}/{path.name}")


def identity(item: str | os.PathLike[str] | bytes) -> str | None:
    """Something that changes when the input's content does, or None if there is no telling."""
    if isinstance(item, bytes) or not Path(item).is_file():
        return None
    status = Path(item).stat()
    return f"{status.st_size}-{status.st_mtime_ns}"
