"""`make bench`: Swath and the baseline in turn, on real pixels, with no cache.

    python -m benchmarks.bench [model] [data] [chips] [start] [--work FOLDER]

Swath runs as its four services. Overlap is 0, as the baseline's is, unless a row says otherwise.
Only tiles that were inferred are counted. A machine's speed drifts, so the contenders take turns,
in rounds; a ratio is the median of the rounds' ratios.
"""

import asyncio
import base64
import functools
import json
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
import grpc
import uvloop

import swath
from benchmarks import scenes
from benchmarks.baseline import Baseline
from benchmarks.parts import NO_CACHE, run_parts
from benchmarks.usage import cpu_seconds, peak_bytes
from swath.v1.gateway_pb2_grpc import GatewayStub
from swath.v1.raster_pb2 import RasterInput, Source
from swath.v1.request_pb2 import IOProcessorRequest
from tests.served import Service, addresses_of, run_swath, serve

ChipCall = Callable[[Path], Awaitable[int]]

_SERVICES = ("gateway", "preprocess", "infer", "postprocess")
_CHIP_REQUESTS = 224
_AT_ONCE = 16


def _compare(contenders: Mapping[str, Callable[[], float]], rounds: int) -> None:
    """Each gives its tiles a second. The first is the baseline."""
    by_round = [[rate() for rate in contenders.values()] for _ in range(rounds)]
    for place, label in enumerate(contenders):
        rate = statistics.median(rates[place] for rates in by_round)
        ratios = sorted(rates[place] / rates[0] for rates in by_round)
        spread = f"{statistics.median(ratios):5.2f}×  ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"  {label:<46}{rate:8.2f} tiles/s  {spread if place else ''}".rstrip(), flush=True)


def _served(scratch: Path, model: str | Path, *allowed: Path) -> Service:
    flags = [part for folder in allowed for part in ("--allow-path", folder)]
    return serve(scratch, [model], NO_CACHE, [*flags, "--http-port", 0])


def _gb(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:.2f} GB"


def _memory(server: Service) -> str:
    return _gb(peak_bytes(map(server.child, _SERVICES)))


def _timed(job: Callable[[], int]) -> Callable[[], float]:
    def rate() -> float:
        started = time.perf_counter()
        return job() / (time.perf_counter() - started)

    return rate


def _by_path(server: Service, scene: Path, out: Path, overlap: int) -> Callable[[], int]:
    def job() -> int:
        with server.client() as client:
            return client.run(f"file://{scene}", out, overlap=overlap).inferred_prompts

    return job


def model(work: Path, scratch: Path) -> None:
    """The full-size flood architecture, on 12 tiles. Its weights are random, so no gate applies."""
    from benchmarks.seeded_models import full_size

    samples = {"int8": scenes.chips_folder(), "int8-per-token": None, "float32": None}
    builds = {name: full_size(work / "models", "flood", name, samples[name]) for name in samples}
    scene, chip = scenes.mosaic(work, 1536, 2048), scenes.mosaic(work, 512)
    with ExitStack() as stack:
        baseline = stack.enter_context(Baseline(chip, model=work / "models" / "flood"))
        contenders: dict[str, Callable[[], float]] = {"baseline": lambda: baseline.rate([scene])}
        servers = {}
        for precision, folder in builds.items():
            server = servers[precision] = stack.enter_context(_served(scratch, folder, work))
            with server.client() as client:
                served = client.models().models[0].precision
            assert served == precision, f"this CPU serves the {precision} build as {served}"
            for overlap in (0, 32):
                job = _by_path(server, scene, scratch / "map.tif", overlap)
                contenders[f"{precision}, overlap {overlap}"] = _timed(job)
        _compare(contenders, rounds=1)
        print(f"  memory: baseline {_gb(baseline.peak_bytes())}", end="")
        print("".join(f", {name} {_memory(server)}" for name, server in servers.items()))


def data(work: Path, scratch: Path) -> None:
    """The data path, on a 10,980 px scene: water-index, and the baseline with no model."""
    scene, out = scenes.mosaic(work), scratch / "map.tif"

    def command(source: Path, *flags: object) -> Callable[[], int]:
        words = ("run", source, "-o", out, "--json", *flags)
        return lambda: int(json.loads(run_swath(*words).stdout)["inferred_prompts"])

    with (
        Baseline(scenes.mosaic(work, 512)) as baseline,
        _served(scratch, "water-index", work) as server,
        Service(scratch, "preprocess", NO_CACHE) as preprocess,
        serve(scratch, config={"stages": addresses_of(preprocess=[preprocess])}) as apart,
    ):
        through, striped = ("--server", server.address), scenes.mosaic(work, striped=True)
        jobs = {
            "by server-side path": _by_path(server, scene, out, 0),
            "by server-side path, overlap 32": _by_path(server, scene, out, 32),
            "uploaded by swath run --server": command(scene, *through, "--overlap", 0),
            "uploaded by swath run --server, overlap 32": command(scene, *through),
            "striped, uploaded": command(striped, *through, "--overlap", 0),
        }
        print(f"  CPU ms a tile in {', '.join(_SERVICES)}, and the sum of their peaks so far:")
        children = [server.child(name) for name in _SERVICES]
        for label, job in jobs.items():
            before = [cpu_seconds(child) for child in children]
            tiles = job()
            spent = (cpu_seconds(child) - at for child, at in zip(children, before, strict=True))
            each = " + ".join(f"{1000 * seconds / tiles:.1f}" for seconds in spent)
            print(f"  {label:<46}{each}; {_memory(server)}", flush=True)
        sent_on = ("--server", apart.address, "--overlap", 0)
        jobs["uploaded, and sent on to preprocess"] = command(scene, *sent_on)
        jobs["swath run, in one process"] = command(scene, "--model", "water-index", "--overlap", 0)
        timed = {label: _timed(job) for label, job in jobs.items()}
        _compare({"baseline": lambda: baseline.rate([scene]), **timed}, rounds=3)
        print(f"  memory: baseline {_gb(baseline.peak_bytes())}, Swath {_memory(server)}")


def chips(work: Path, scratch: Path) -> None:
    """Single 13-band chips, 16 at once: water-index, and the baseline with no model."""
    paths = scenes.chip_files()
    with (
        Baseline(paths[0], indices=scenes.SIX_BAND_INDICES) as baseline,
        _served(scratch, "water-index", scenes.chips_folder()) as server,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop,
    ):
        stack = AsyncExitStack()
        calls = loop.run(stack.enter_async_context(_chip_calls(server, paths)))

        def theirs() -> float:
            return max(baseline.rate(paths * 3, at_once) for at_once in (1, _AT_ONCE))

        def ours(call: ChipCall) -> float:
            return loop.run(_closed_loop(call, paths))

        rates = {label: functools.partial(ours, call) for label, call in calls.items()}
        _compare({"baseline, at its better of 1 and 16 at once": theirs, **rates}, rounds=5)
        loop.run(stack.aclose())


@asynccontextmanager
async def _chip_calls(server: Service, paths: Sequence[Path]) -> AsyncIterator[dict[str, ChipCall]]:
    """Requests with a file in them are made beforehand, as the client shares the cores."""
    contents = {path: path.read_bytes() for path in paths}
    url = f"http://{server.addresses['gateway']['http']}/pooling"
    forms = {
        path: b'{"data": {"data": "%s", "data_format": "b64"}}' % base64.b64encode(content)
        for path, content in contents.items()
    }
    async with (
        grpc.aio.insecure_channel(server.address) as channel,
        swath.AsyncClient(server.address) as client,
        swath.AsyncPipeline(swath.load_config(None, **NO_CACHE), model="water-index") as pipeline,
        aiohttp.ClientSession(headers={"Content-Type": "application/json"}) as session,
    ):
        gateway = GatewayStub(channel)

        def request(**source: Any) -> IOProcessorRequest:
            return IOProcessorRequest(raster=RasterInput(sources=[Source(**source)]))

        async def unary(message: IOProcessorRequest) -> int:
            return (await gateway.Process(message)).inferred_prompts

        async def run(runner: swath.AsyncClient | swath.AsyncPipeline, path: Path) -> int:
            return (await runner.run(path)).inferred_prompts

        inferred = {path: await run(client, path) for path in paths}
        with_file = {path: request(content=content) for path, content in contents.items()}

        async def post(path: Path) -> int:
            async with session.post(url, data=forms[path], raise_for_status=True) as reply:
                await reply.read()
            return inferred[path]

        yield {
            "Process, by server-side path": lambda path: unary(request(path=str(path))),
            "Process, with the file": lambda path: unary(with_file[path]),
            "swath.AsyncClient, uploading": lambda path: run(client, path),
            "POST /pooling, in base64": post,
            "swath.AsyncPipeline, in one process": lambda path: run(pipeline, path),
        }


async def _closed_loop(call: ChipCall, paths: Sequence[Path]) -> float:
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
    """swath run on one chip, the whole process, after its first run."""
    command = ("run", scenes.one_chip(), "-o", scratch / "map.tif", "--model")
    for name in ("flood-tiny", "water-index"):
        seconds = []
        for _ in range(6):
            started = time.perf_counter()
            run_swath(*command, name, check=True)
            seconds.append(time.perf_counter() - started)
        print(f"  {name:<46}{statistics.median(seconds[1:]):8.2f} s")


if __name__ == "__main__":
    list(run_parts(__doc__, model, data, chips, start))
