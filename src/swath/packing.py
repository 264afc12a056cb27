"""A user's inputs as `Source` messages, and the files that must travel with them."""

import hashlib
import json
import os
import uuid
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import unquote

from swath import s3
from swath.access import Access, is_url, redact, url_path
from swath.config import Limits
from swath.errors import InvalidInputError, LimitError, NotFoundError, SwathError
from swath.sources import folders, stac
from swath.sources.formats import HEAD_BYTES, format_of, read_start
from swath.sources.sidecars import place_of, sidecars
from swath.v1.raster_pb2 import Source

Input = str | os.PathLike[str] | bytes

_INLINE_BYTES = 2**16
_MAX_AOI_BYTES = 32 * 2**20
_OWN = Access(trusted=True)


def pack(item: Input, uploads: list[Path] | None, scratch: Path) -> Source:
    """Describe one input for a request.

    For a pipeline in this process `uploads` is None, and a path stays a path. Otherwise the local
    files that the server needs are appended to it; some of them may be written to `scratch`.
    """
    if isinstance(item, bytes):
        return Source(content=item) if uploads is None else _pack_bytes(item, uploads, scratch)
    location = os.fspath(item)
    if is_url(location):
        return Source(url=location)
    if location.startswith("file://"):
        return Source(path=unquote(location.removeprefix("file://")))
    path = _local(location)
    if uploads is None:
        return Source(path=str(path))
    name = folders.telling_name(Path(os.path.normpath(path)))
    if path.is_dir():
        inside = folders.scene_files(location, folders.walk(path))
        members = [_upload(path / member, member, uploads, scratch) for member in inside]
        return Source(name=name, members=members)
    source = _upload(path, name, uploads, scratch)
    if format_of(read_start(path, location)) == "JSON":
        # In a list of band files it may be unrelated, so it is for the server to refuse.
        with suppress(InvalidInputError, LimitError):
            _add_assets(source, _read_item(path), path, uploads, scratch)
    return source


def _local(location: str) -> Path:
    if "://" in location:
        raise InvalidInputError(f"{redact(location)!r} is not an http(s):// or s3:// URL")
    if not location or not os.path.exists(location):  # noqa: PTH110 - Path.exists can raise.
        raise NotFoundError(f"{location!r} does not exist")
    path = Path(location).absolute()
    if str(path).encode(errors="replace").decode() != str(path):
        raise InvalidInputError(f"the path {location!r} is not valid UTF-8; rename it")
    return path


def _pack_bytes(content: bytes, uploads: list[Path], scratch: Path) -> Source:
    if len(content) <= _INLINE_BYTES:
        source = Source(content=content)
    else:
        uploads.append(scratch / uuid.uuid4().hex)
        uploads[-1].write_bytes(content)
        source = Source(upload=len(uploads) - 1)
    if format_of(content[:HEAD_BYTES]) == "JSON":
        _add_assets(source, stac.parse_item(content, "the input"), None, uploads, scratch)
    return source


def _upload(path: Path, name: str, uploads: list[Path], scratch: Path) -> Source:
    kind = format_of(read_start(path, name))
    if kind == "VRT" or (kind in ("GTiff", "JP2OpenJPEG") and sidecars(path)):
        from swath.sources.flatten import flatten

        path = flatten(path, scratch / f"{uuid.uuid4().hex}.tif")
    uploads.append(path)
    return Source(upload=len(uploads) - 1, name=name)


def _add_assets(
    source: Source, item: stac.Item, item_at: Path | None, uploads: list[Path], scratch: Path
) -> None:
    """A server follows no link in an uploaded item, so the request names each asset itself."""
    for asset in item.assets:
        at = item.locate(asset, item_at)
        if isinstance(at, str):
            source.members.add(url=at, name=asset.href)
        elif at.is_file() and format_of(read_start(at, asset.key)) not in ("JSON", "unknown"):
            source.members.append(_upload(at, asset.href, uploads, scratch))


def _read_item(path: Path) -> stac.Item:
    return stac.parse_item(read_start(path, path.name, stac.MAX_ITEM_BYTES + 1), path.name)


def files_read(path: Path, access: Access = _OWN) -> list[Path] | None:
    """Every file that a local scene is read from, or None if it holds links to others."""
    is_folder = path.is_dir()
    inside = folders.scene_files(path.name, folders.walk(path, access.path)) if is_folder else [""]
    files = [path / name for name in inside]
    if any(
        format_of(read_start(access.path(file), file.name)) in ("VRT", "JSON") for file in files
    ):
        return None
    return files + [sidecar for file in files for sidecar in sidecars(place_of(file, access))]


def identity(item: Input) -> str | None:
    """Something cheap that changes when the input's content does; None if there is no telling."""
    if isinstance(item, bytes):
        return hashlib.sha256(item).hexdigest()
    location = os.fspath(item)
    try:
        marks = _marks(location if is_url(location) else _local(location), follow=True)
    except (SwathError, OSError):
        return None
    return None if None in marks else hashlib.sha256(repr(marks).encode()).hexdigest()


def _marks(at: Path | str, *, follow: bool) -> list[object]:
    """What changes with each file of a source; None for a file that gives no such thing."""
    if isinstance(at, str):
        return _remote_marks(at, follow=follow)
    if at.is_dir():
        inside = folders.scene_files(at.name, folders.walk(at))
        return [at.name, *(mark for name in inside for mark in _marks(at / name, follow=False))]
    files = [at, *sidecars(at)] if at.exists() else []
    # The change time moves even when a copy keeps the old modification time.
    marks: list[object] = [
        (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for status in map(Path.stat, files)
    ]
    kind = format_of(read_start(at, at.name)) if files else None
    if kind == "JSON" and follow:
        return marks + _asset_marks(_read_item(at), at)
    if kind == "VRT":
        import rasterio

        with rasterio.open(at) as dataset:
            for name in dataset.files[1:]:
                nested = name.lower().endswith(".vrt") or not Path(name).is_file()
                marks += [None] if nested else _marks(Path(name), follow=False)
    return marks


def _remote_marks(url: str, *, follow: bool) -> list[object]:
    from swath.sources.remote import RemoteFile

    if s3.is_folder(url):
        return list(s3.listing(url, folders.MAX_ENTRIES).items())
    with closing(RemoteFile(url, _OWN)) as file:
        marks: list[object] = [(file.name, file.size, file.version) if file.version else None]
        head = file.read(0, HEAD_BYTES)
    if follow and (not head or format_of(head) == "JSON"):
        with closing(RemoteFile(url, _OWN, max_download_bytes=stac.MAX_ITEM_BYTES)) as file:
            if format_of(file.read(0, HEAD_BYTES)) == "JSON":
                item = stac.parse_item(file.read(0, stac.MAX_ITEM_BYTES + 1), file.name)
                marks += _asset_marks(item, url)
    return marks


def _asset_marks(item: stac.Item, item_at: Path | str) -> list[object]:
    return [m for asset in item.assets for m in _marks(item.locate(asset, item_at), follow=False)]


def scene_name(item: str | os.PathLike[str]) -> str:
    """What to call the map of an input, without a suffix."""
    location = os.fspath(item)
    if "://" in location:
        name = url_path(location).name
    else:
        name = Path(os.path.normpath(Path(location).absolute())).name
    has_suffix = folders.is_raster(name) or name.lower().endswith((".json", ".geojson", ".safe"))
    return (name.rpartition(".")[0] if has_suffix else name).strip(".") or "scene"


def read_record(location: str | os.PathLike[str]) -> str | None:
    """The SWATH_RECORD tag of the map at a path or an s3:// URL, if there is such a map."""
    from swath.sources.raster_file import RasterFile

    location = os.fspath(location)
    with suppress(SwathError):
        if not is_url(location):
            with RasterFile(Path(location).absolute(), location, Limits()) as raster:
                return raster.header.tags.get("SWATH_RECORD")
        from swath.sources.remote import RemoteFile

        with closing(RemoteFile(location, _OWN)) as file, RasterFile(file, "", Limits()) as raster:
            return raster.header.tags.get("SWATH_RECORD")
    return None


def read_aoi(path: str | os.PathLike[str]) -> str:
    """The text of a GeoJSON file, for `RasterInput.aoi_geojson`."""
    name = os.fspath(path)
    content = read_start(Path(name), name, _MAX_AOI_BYTES + 1)
    if len(content) > _MAX_AOI_BYTES:
        raise LimitError(f"the area {name!r} is over {_MAX_AOI_BYTES:,} bytes; simplify it")
    if format_of(content[:HEAD_BYTES]) != "JSON":
        raise InvalidInputError(f"the area {name!r} is not GeoJSON; export it as that, in WGS 84")
    # Only names and other properties can hold what does not decode, and they are not used.
    return content.decode(json.detect_encoding(content), errors="replace")
