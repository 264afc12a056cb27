"""What the way a scene is saved costs, in memory and in time.

    TEST_IMAGERY=FOLDER python -m benchmarks.sources [--scenes FOLDER] [PART...]

Every figure is of a whole `swath run` process, with no model to wait for. Figures for a tile leave out
what that process takes to start, which is measured on a scene of one pixel. The first run also
builds the scenes, which takes some minutes and 8 GB of disk.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import rasterio
import rasterio.shutil
import rasterio.warp
from rasterio.windows import Window

from benchmarks import scenes
from benchmarks.cases import TILE_PX, Case, cases
from benchmarks.scenes import DEFLATE, FULL_SIDE_PX
from tests.served import SWATH, WITH_DOUBLES
from tests.servers import FileServer

_SIDE_PX = 10 * TILE_PX
_NO_OVERLAP = ("--overlap", "0")

# A child's peak memory starts from its parent's, so a small process stands between them.
_MEASURE = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mb: float


def run(source: Path | Case, *options: str, status: int = 0) -> Cost:
    case = source if isinstance(source, Case) else Case(source)
    with tempfile.TemporaryDirectory() as folder:
        command = [*SWATH, "run", *case.arguments(Path(folder)), *options]
        began = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-S", "-c", _MEASURE, *command],
            cwd=folder,
            env=os.environ | WITH_DOUBLES,
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - began
    ended, cpu_seconds, peak_bytes = map(float, done.stdout.split())
    if ended != status:
        sys.exit(f"{source}: exit status {ended:g}\n{done.stderr}")
    return Cost(seconds, cpu_seconds, peak_bytes / 1e6)


def quickest(source: Path | Case, *options: str, status: int = 0) -> Cost:
    return min((run(source, *options, status=status) for _ in range(3)), key=lambda c: c.seconds)


def memory(folder: Path) -> None:
    """Peak memory of a 10,980 px scene in six bands, at the default overlap."""
    every_output = "--probabilities p.tif --vector v.geojson --preview p.png".split()  # noqa: SIM905
    one_strip = scenes.build(
        folder / "one-strip.tif", FULL_SIDE_PX, FULL_SIDE_PX, blockysize=FULL_SIDE_PX, **DEFLATE
    )
    cases = [
        ("tiled", scenes.mosaic(folder), [], 1000),
        ("striped", scenes.mosaic(folder, striped=True), [], 1000),
        ("six band files", scenes.band_files(folder), [], 1500),
        ("tiled, every output", scenes.mosaic(folder), every_output, 1500),
        ("one strip", one_strip, [], 1.5 * FULL_SIDE_PX**2 * 12 / 1e6),
    ]
    print(f"{'':24}{'peak MB':>9}{'target':>9}{'seconds':>9}")
    for name, source, options, target in cases:
        cost = run(source, *options)
        print(f"{name:24}{cost.peak_mb:9.0f}{target:9.0f}{cost.seconds:9.1f}", flush=True)


def scaling(folder: Path) -> None:
    """Time for a tile at ten times the area; the target is 1.3 times at most."""
    start = quickest(scenes.mosaic(folder, 1))
    small = quickest(scenes.mosaic(folder, 6 * TILE_PX, 8 * TILE_PX), *_NO_OVERLAP)
    large = quickest(scenes.mosaic(folder), *_NO_OVERLAP)
    each = [(cost.seconds - start.seconds) / n * 1000 for cost, n in ((small, 48), (large, 484))]
    print(f"48 tiles: {each[0]:.1f} ms; 484 tiles: {each[1]:.1f} ms; {each[1] / each[0]:.2f}×")


def refusal(folder: Path) -> None:
    """Time to refuse a small file that declares 480 GB; the target is one second."""
    path = folder / "huge.tif"
    size = {"height": 200_000, "width": 200_000, "count": 6, "dtype": "uint16"}
    blocks = {"tiled": True, "blockxsize": 8192, "blockysize": 8192, "sparse_ok": True}
    with rasterio.open(scenes.mosaic(folder, 1)) as model:
        rasterio.open(path, "w", **model.profile | size | blocks).close()
    cost = quickest(path, status=2)
    print(f"{path.stat().st_size:,} bytes: {cost.seconds:.2f} s, {cost.peak_mb:.0f} MB")


def fetching(folder: Path) -> None:
    """What a --bbox of one tile, across four blocks, fetches of a COG; the target is under 2%."""
    path = folder / "cog.tif"
    if not path.exists():
        partial = path.with_suffix(".partial")
        rasterio.shutil.copy(scenes.mosaic(folder), partial, "COG", compress="deflate", predictor=2)
        partial.replace(path)
    with rasterio.open(path) as cog:
        corners = cog.window_bounds(Window(4900, 4900, 480, 480))
        box = rasterio.warp.transform_bounds(cog.crs, "EPSG:4326", *corners)
    with FileServer(folder) as server:
        run(Case(path, f"{server.url}/{path.name}"), f"--bbox={','.join(map(str, box))}")
    share = server.sent_bytes / path.stat().st_size
    print(f"{server.sent_bytes / 1e6:.1f} MB in {len(server.requests)} requests: {share:.2%}")


def layouts(folder: Path) -> None:
    """CPU time for a tile with --overlap 0, and how much of it is more than GDAL's decoding."""
    start = quickest(scenes.mosaic(folder, 1))
    print(f"{'':26}{'ms':>7}{'decoding':>10}{'the rest':>10}{'peak MB':>9}")
    with cases(folder, _SIDE_PX) as found:
        for name, case in found.items():
            cost = quickest(case, *_NO_OVERLAP)
            files = sorted(case.path.iterdir()) if case.path.is_dir() else [case.path]
            tiles, decoding = min(_decode(files) for _ in range(3))
            whole, own = ((cost.cpu_seconds - start.cpu_seconds) * 1000 / tiles, decoding / tiles)
            print(
                f"{name:26}{whole:7.1f}{own:10.1f}{whole - own:10.1f}{cost.peak_mb:9.0f}",
                flush=True,
            )


def _decode(paths: Iterable[Path]) -> tuple[float, float]:
    """How many tiles a scene has, and the CPU milliseconds that reading its six bands takes."""
    tiles, began = 0.0, time.process_time()
    for path in paths:
        with rasterio.Env(GDAL_CACHEMAX=32 * 2**20), rasterio.open(path) as file:
            tiles = max(tiles, file.height * file.width / TILE_PX**2)
            wanted = [n for n, name in enumerate(file.descriptions, 1) if name in scenes.SIX_BANDS]
            rows, columns = file.block_shapes[0]
            rows = max(rows, 2**19 // columns // rows * rows)
            for row in range(0, file.height, rows):
                for column in range(0, file.width, columns):
                    file.read(wanted or None, window=Window(column, row, columns, rows))
    return tiles, (time.process_time() - began) * 1000


def main() -> None:
    parts = {part.__name__: part for part in (memory, scaling, refusal, fetching, layouts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--scenes", type=Path, default=Path(tempfile.gettempdir()) / "scenes")
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        print(f"\n{parts[name].__doc__}", flush=True)
        parts[name](arguments.scenes.absolute())


if __name__ == "__main__":
    main()
