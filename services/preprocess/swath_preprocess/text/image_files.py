"""The bytes of an image file, from wherever a request says that it is."""

from contextlib import closing
from pathlib import Path

from swath.errors import InvalidInputError, LimitError
from swath.plugins import PreprocessJob
from swath.sources.formats import read_start
from swath.v1.raster_pb2 import Source


def read_image_file(job: PreprocessJob, source: Source) -> bytes:
    """No file may be larger than one that could have come inside the request."""
    location = source.WhichOneof("location")
    if location == "content":
        return source.content
    if location == "path":
        return _read(job.access.path(source.path), source.path, job.limits.message_bytes)
    if location == "url":
        return _fetch(job, source.url)
    if location == "upload" and source.upload < len(job.uploads):
        name = source.name or f"upload {source.upload}"
        return _read(job.uploads[source.upload], name, job.limits.message_bytes)
    raise InvalidInputError("a raw image needs its content, a path, a URL or an upload that exists")


def _read(path: Path, name: str, most_bytes: int) -> bytes:
    read_start(path, name)  # Says why, if it is not a file that can be read.
    size = path.stat().st_size
    _check_size(name, size, most_bytes)
    return read_start(path, name, size)


def _fetch(job: PreprocessJob, url: str) -> bytes:
    from swath.sources.remote import RemoteFile  # Its HTTP library takes a while to import.

    most = job.limits.message_bytes
    remote = RemoteFile(
        url,
        job.access,
        max_download_bytes=most,
        scratch=job.scratch,
        check_cancelled=job.check_cancelled,
    )
    with closing(remote):
        _check_size(remote.name, remote.size, most)
        return remote.read(0, remote.size)


def _check_size(name: str, size: int, most: int) -> None:
    if size > most:
        raise LimitError(
            f"the image {name!r} has {size} bytes; the most is {most} (limits.message_bytes)"
        )
