"""`make bench`: Swath and the baseline in turn, on real pixels, with no cache.

    python -m benchmarks.bench [model] [data] [chips] [start] [--work FOLDER]

Swath runs as its four services. Overlap is 0, as the baseline's is, unless a row says otherwise.
Only tiles that were inferred are counted. Scenes and seeded models are kept in the work folder.
"""

import argparse
import asyncio
import base64
import json
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import grpc

import swath
from benchmarks import baseline, scenes
from benchmarks.usage import cpu_seconds, peak_bytes
from swath.v1.gateway_pb2_grpc import GatewayStub
from swath.v1.raster_pb2 import RasterInput, Source
from swath.v1.request_pb2 import IOProcessorRequest
from tests.served import Service, run_swath, serve

_SERVICES = ("gateway", "preprocess", "infer", "postprocess")
_NO_CACHE = {"limits": {"cache_bytes": 0}}
_SENTINEL_2_INDICES = [1, 2, 3, 8, 11, 12]
_CHIP_REQUESTS = 448
_AT_ONCE = 16


def _row(label: str, rate: float, against: baseline.Baseline | None = None, note: str = "") -> None:
    ratio = f"{rate / against.tiles_per_second:5.2f}×" if against else " " * 6
    print(f"  {label:<46}{rate:8.2f} tiles/s  {ratio}  {note}".rstrip(), flush=True)


def _served(scratch: Path, model: str | Path, *allowed: Path) -> Service:
    flags = [part for folder in allowed for part in ("--allow-path", folder)]
    return serve(scratch, [model], _NO_CACHE, [*flags, "--http-port", 0])


def _median_rate(job: Callable[[], int], repeats: int = 3) -> float:
    rates = []
    for _ in range(repeats):
        started = time.perf_counter()
        rates.append(job() / (time.perf_counter() - started))
    return statistics.median(rates)


def _by_path(client: swath.Client, scene: Path, out: Path, overlap: int) -> Callable[[], int]:
    return lambda: client.run(f"file://{scene}", out, overlap=overlap).inferred_prompts


def model(work: Path, scratch: Path) -> None:
    from benchmarks.seeded_models import full_size

    samples = scenes.imagery_folder() / "sen1floods11"
    builds = {
        precision: full_size(work / "models", "flood", precision, samples if with_samples else None)
        for precision, with_samples in {"int8": 1, "int8-per-token": 0, "float32": 0}.items()
    }
    scene, chip = scenes.mosaic(work, 1536, 2048), scenes.mosaic(work, 512)
    print("The full-size flood architecture, on 12 tiles. Its weights are random, so the")
    print("accuracy gate does not apply to it; both int8 recipes pass the gate on flood-tiny.")
    theirs = baseline.measure([scene], chip, model=work / "models" / "flood")
    _row("baseline", theirs.tiles_per_second, note=f"{theirs.peak_bytes / 1e9:.2f} GB")
    for precision, folder in builds.items():
        with _served(scratch, folder, work) as server, server.client() as client:
            served = client.models().models[0].precision
            assert served == precision, f"this CPU serves the {precision} build as {served}"
            for overlap in (0, 32):
                rate = _median_rate(_by_path(client, scene, scratch / "map.tif", overlap), 1)
                memory = f"{peak_bytes(map(server.child, _SERVICES)) / 1e9:.2f} GB"
                _row(f"{precision}, overlap {overlap}", rate, theirs, memory)


def data(work: Path, scratch: Path) -> None:
    scene, out = scenes.mosaic(work), scratch / "map.tif"
    print("The data path, on 10,980 × 10,980 × 6: water-index, and the baseline with no model.")
    theirs = baseline.measure([scene], scenes.mosaic(work, 512))
    _row("baseline", theirs.tiles_per_second, note=f"{theirs.peak_bytes / 1e9:.2f} GB")
    with _served(scratch, "water-index", work) as server, server.client() as client:
        children = {name: server.child(name) for name in _SERVICES}

        def uploaded(source: Path, *flags: object) -> Callable[[], int]:
            command = ("run", source, "-o", out, "--json", *flags)
            return lambda: int(json.loads(run_swath(*command).stdout)["inferred_prompts"])

        through = ("--server", server.address)
        jobs = {
            "by server-side path": _by_path(client, scene, out, 0),
            "by server-side path, overlap 32": _by_path(client, scene, out, 32),
            "uploaded by swath run --server": uploaded(scene, *through, "--overlap", 0),
            "uploaded by swath run --server, overlap 32": uploaded(scene, *through),
            "striped, uploaded": uploaded(
                scenes.mosaic(work, striped=True), *through, "--overlap", 0
            ),
        }
        for label, job in jobs.items():
            before = {name: cpu_seconds(child) for name, child in children.items()}
            tiles = job()
            spent = (
                f"{1000 * (cpu_seconds(c) - before[n]) / tiles:.1f}" for n, c in children.items()
            )
            note = f"CPU ms a tile: {' + '.join(spent)}"
            note += f"; {peak_bytes(children.values()) / 1e9:.2f} GB"
            _row(label, _median_rate(job), theirs, note)
        print(f"  CPU is of {', '.join(_SERVICES)}; memory is the sum of their peaks so far.")
    alone = uploaded(scene, "--model", "water-index", "--overlap", 0)
    _row("swath run, in one process", _median_rate(alone), theirs)


def chips(work: Path, scratch: Path) -> None:
    folder = (scenes.imagery_folder() / "sen1floods11").resolve()
    paths = sorted(folder.glob("*_S2Hand.tif"))
    print(f"Single 13-band chips, {_AT_ONCE} at once: water-index, and the baseline with no model.")
    theirs = max(
        (
            baseline.measure(paths * 8, paths[0], indices=_SENTINEL_2_INDICES, at_once=at_once)
            for at_once in (1, _AT_ONCE)
        ),
        key=lambda each: each.tiles_per_second,
    )
    _row("baseline, at its better of 1 and 16 at once", theirs.tiles_per_second)
    with _served(scratch, "water-index", folder) as server:
        for label, rate in asyncio.run(_chip_rates(server, paths)).items():
            _row(label, rate, theirs)


async def _chip_rates(server: Service, paths: Sequence[Path]) -> dict[str, float]:
    contents = {path: path.read_bytes() for path in paths}
    url = f"http://{server.addresses['gateway']['http']}/pooling"
    forms = {
        path: json.dumps({"data": {"data": base64.b64encode(c).decode(), "data_format": "b64"}})
        for path, c in contents.items()
    }
    async with (
        grpc.aio.insecure_channel(server.address) as channel,
        swath.AsyncClient(server.address) as client,
        swath.AsyncPipeline(swath.load_config(None, **_NO_CACHE), model="water-index") as pipeline,
        aiohttp.ClientSession(headers={"Content-Type": "application/json"}) as session,
    ):
        gateway = GatewayStub(channel)

        async def unary(**source: Any) -> int:
            request = IOProcessorRequest(raster=RasterInput(sources=[Source(**source)]))
            return (await gateway.Process(request)).inferred_prompts

        async def run(runner: swath.AsyncClient | swath.AsyncPipeline, path: Path) -> int:
            return (await runner.run(path)).inferred_prompts

        inferred = {path: await run(client, path) for path in paths}

        async def post(path: Path) -> int:
            async with session.post(url, data=forms[path].encode(), raise_for_status=True) as reply:
                await reply.read()
            return inferred[path]

        calls: dict[str, Callable[[Path], Awaitable[int]]] = {
            "Process, by server-side path": lambda path: unary(path=str(path)),
            "Process, with the file": lambda path: unary(content=contents[path]),
            "swath.AsyncClient, uploading": lambda path: run(client, path),
            "POST /pooling, in base64": post,
            "swath.AsyncPipeline, in one process": lambda path: run(pipeline, path),
        }
        return {label: await _closed_loop(call, paths) for label, call in calls.items()}


async def _closed_loop(call: Callable[[Path], Awaitable[int]], paths: Sequence[Path]) -> float:
    async def rate(requests: int) -> float:
        waiting = (paths[number % len(paths)] for number in range(requests))

        async def work() -> int:
            return sum([await call(path) for path in waiting])

        started = time.perf_counter()
        tiles = sum(await asyncio.gather(*(work() for _ in range(_AT_ONCE))))
        return tiles / (time.perf_counter() - started)

    await rate(2 * _AT_ONCE)
    return await rate(_CHIP_REQUESTS)


def start(work: Path, scratch: Path) -> None:
    chip = scenes.imagery_folder() / "sen1floods11" / "India_900498_S2Hand.tif"
    print("swath run on one chip, the whole process, after its first run:")
    for name in ("flood-tiny", "water-index"):

        def once(name: str = name) -> int:
            run_swath("run", chip, "-o", scratch / "map.tif", "--model", name, check=True)
            return 1

        once()
        print(f"  {name:<46}{1 / _median_rate(once, 5):8.2f} s")


def main() -> None:
    parts = {part.__name__: part for part in (model, data, chips, start)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--work", type=Path, default=Path("out"))
    args = parser.parse_args()
    for part in [parts[name] for name in args.parts or parts]:
        with tempfile.TemporaryDirectory() as scratch:
            part(args.work.resolve(), Path(scratch))
        print()


if __name__ == "__main__":
    main()
