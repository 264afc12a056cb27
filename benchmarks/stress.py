"""`make stress`: the four services under overload, abuse and scale-out, all on loopback.

    python -m benchmarks.stress [overload] [fairness] [leaks] [stopping] [scaling] [--work FOLDER]

It prints each figure beside its bound, and exits with 1 if any is missed.
"""

import asyncio
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

import swath
from benchmarks import scenes
from benchmarks.parts import NO_CACHE, run_parts
from benchmarks.usage import resident_bytes
from swath.v1.gateway_pb2_grpc import GatewayStub
from swath.v1.raster_pb2 import RasterInput, Source
from swath.v1.request_pb2 import IOProcessorRequest
from tests.served import SWATH, WITH_DOUBLES, Service, addresses_of, serve, started, wait_until

Checks = Iterator[tuple[str, bool]]

_WAITING = {"models": {"waiting": {"engine": "waiting", "options": {"seconds": 0.1}}}}
_LEVEL = 1.1
"""How much memory may grow, after warming up, and count as level."""


def _request(content: bytes, **fields: Any) -> IOProcessorRequest:
    return IOProcessorRequest(raster=RasterInput(sources=[Source(content=content)]), **fields)


async def _status(call: Any) -> str:
    with suppress(grpc.aio.AioRpcError, asyncio.CancelledError):
        await call
    return str((await call.code()).name)


def overload(work: Path, scratch: Path) -> Checks:
    """flood-tiny, sent chips at ten times the rate that it can map them."""
    request = _request(scenes.mosaic(work, 512).read_bytes())

    async def run(server: Service) -> list[tuple[str, bool]]:
        async with grpc.aio.insecure_channel(server.address) as channel:
            gateway, ends = GatewayStub(channel), list[tuple[float, str]]()

            async def send() -> None:
                status = await _status(gateway.Process(request))
                ends.append((time.monotonic(), status))

            async def busy(until: float) -> None:
                while time.monotonic() < until:
                    await send()

            def completed(start: float, end: float) -> float:
                return sum(start < at <= end and s == "OK" for at, s in ends) / (end - start)

            peak = 0.0
            for at_once in (4, 16):
                began = time.monotonic()
                await asyncio.gather(*(busy(began + 12) for _ in range(at_once)))
                peak = max(peak, completed(began + 2, began + 12))
            ends.clear()
            began, calls, memory = time.monotonic(), [], []
            for number in range(round(10 * peak * 60)):
                await asyncio.sleep(began + number / (10 * peak) - time.monotonic())
                calls.append(asyncio.create_task(send()))
                if number % round(10 * peak) == 0:
                    memory.append(resident_bytes(server.processes()[1:]))
            ended = time.monotonic()
            await asyncio.gather(*calls)
        statuses, rate = Counter(status for _, status in ends), completed(began + 5, ended)
        early, late, sent = max(memory[10:30]), max(memory[40:]), len(calls) / (ended - began)
        return [
            (f"sent {sent:.0f}/s against a peak of {peak:.1f}/s", sent > 9.5 * peak),
            (f"statuses {dict(statuses)}", statuses.keys() == {"OK", "RESOURCE_EXHAUSTED"}),
            (f"completed {rate:.1f}/s, {rate / peak:.0%} of the peak (80%)", rate >= 0.8 * peak),
            (f"memory {early / 1e6:.0f} MB, then {late / 1e6:.0f} MB", late <= _LEVEL * early),
        ]

    with serve(scratch, ["flood-tiny"], NO_CACHE) as server:
        yield from asyncio.run(run(server))


def fairness(work: Path, scratch: Path) -> Checks:
    """A chip's time during a 10,980 px scene, against its time alone."""
    chip, scene = scenes.mosaic(work, 512), f"file://{scenes.mosaic(work)}"
    for model in ("flood-tiny", "water-index"):
        with (
            serve(scratch, [model], NO_CACHE, ["--allow-path", work]) as server,
            server.client() as client,
            ThreadPoolExecutor(1) as thread,
        ):

            def timed() -> float:
                time.sleep(0.07)  # Or each chip would come in step with the model's tiles.
                began = time.perf_counter()
                client.run(chip)
                return time.perf_counter() - began

            alone = statistics.median(timed() for _ in range(20))
            during: list[float] = []
            while len(during) < 20:
                long = thread.submit(client.run, scene)
                wait_until(lambda: server.metric("swath_waiting_prompts") > 10)
                while (seconds := timed()) and not long.done():
                    during.append(seconds)
                long.result()
        median, worst = statistics.median(during), max(during)
        yield (
            f"{model}: {1000 * alone:.0f} ms alone; {median / alone:.1f}× that during the scene "
            f"(3×), and {worst / alone:.1f}× at worst, of {len(during)}",
            median <= 3 * alone,
        )


def leaks(work: Path, scratch: Path) -> Checks:
    """5,000 requests, of which over half go wrong in one way or another."""
    good = scenes.mosaic(work, 600)
    content = good.read_bytes()
    (cut := scratch / "cut.tif").write_bytes(content[: len(content) // 2])
    (text := scratch / "text.tif").write_text("not a raster")
    kinds: list[tuple[Any, dict[str, Any]]] = [
        (good, {}),
        (good, {"overlap": 0, "vector": scratch / "v.geojson", "preview": scratch / "p.png"}),
        (content, {}),
        (cut, {}),
        (text, {}),
        (good, {"bands": "1,2"}),
        (good, {"model": "absent"}),
        (f"file://{good}", {}),
        (good, {"timeout": 0.004}),
        (good, {"timeout": 0.06}),
    ]

    async def send(address: str, count: int) -> Counter[str]:
        statuses, numbers = Counter[str](), iter(range(count))

        async def work() -> None:
            for number in numbers:
                inputs, options = kinds[number % len(kinds)]
                try:
                    await client.run(inputs, **options)
                    statuses["OK"] += 1
                except swath.SwathError as error:
                    statuses[error.status] += 1

        async with swath.AsyncClient(address) as client:
            await asyncio.gather(*(work() for _ in range(8)))
        return statuses

    with serve(scratch, config=NO_CACHE) as server:
        children, marks = server.processes()[1:], []
        for count in (1000, 5000):  # The first lets the thread pools and the heaps fill.
            statuses = asyncio.run(send(server.address, count))
            time.sleep(2)
            marks.append((resident_bytes(children), sum(child.num_fds() for child in children)))
        (memory, descriptors), (memory_after, descriptors_after) = marks
        files = len(list(server.scratch.iterdir()))
    yield f"statuses {dict(statuses)}", not statuses.keys() & {"INTERNAL", "UNAVAILABLE"}
    yield (
        f"memory {memory / 1e6:.0f} MB, then {memory_after / 1e6:.0f} MB",
        memory_after <= _LEVEL * memory,
    )
    yield (
        f"descriptors {descriptors}, then {descriptors_after}",
        descriptors_after <= descriptors + 8,
    )
    yield f"{files} files left", not files


def stopping(work: Path, scratch: Path) -> Checks:
    """How long work goes on after a client has cancelled, timed out or vanished."""
    scene = f"file://{scenes.mosaic(work)}"
    with serve(scratch, [], _WAITING, ["--allow-path", work], WITH_DOUBLES) as server:

        def activity() -> list[float]:
            stages = ("preprocess", "infer", "postprocess")
            return [server.metric("swath_busy_seconds_total", stage) for stage in stages]

        command = [*SWATH, "run", scene, "-o", f"{scratch}/map.tif", "--server", server.address]
        for ending in ("cancel", "deadline", "kill -9"):
            flags = ["--timeout", "3"] if ending == "deadline" else []
            with subprocess.Popen([*command, *flags], stderr=subprocess.DEVNULL) as client:
                wait_until(lambda: server.metric("swath_waiting_prompts", "infer"))
                if ending != "deadline":
                    time.sleep(1)
                    client.send_signal(2 if ending == "cancel" else 9)
            ended = last = time.monotonic()
            seen = activity()
            while time.monotonic() < ended + 4:
                if (now := activity()) != seen or any(server.scratch.iterdir()):
                    seen, last = now, time.monotonic()
            yield (
                f"{ending}: idle and no file left after {last - ended:.2f} s (2)",
                last < ended + 2,
            )


def scaling(work: Path, scratch: Path) -> Checks:
    """A simulation: one scene over infer replicas whose engine waits 100 ms a tile."""
    scene, rates = f"file://{scenes.mosaic(work)}", {}
    with started(
        *(Service(scratch, "infer", _WAITING, env=WITH_DOUBLES) for _ in range(8))
    ) as all_:
        for count in (1, 2, 4, 8):
            config = {"stages": addresses_of(infer=all_[:count])}
            with (
                serve(scratch, [], config, ["--allow-path", work]) as front,
                front.client() as client,
            ):
                began = time.perf_counter()
                tiles = client.run(scene).inferred_prompts
                rates[count] = tiles / (time.perf_counter() - began)
            efficiency = rates[count] / (count * rates[1])
            text = f"{count} replicas: {rates[count]:.1f} tiles/s, {efficiency:.0%} efficient"
            yield (f"{text} (85%)", efficiency >= 0.85) if count == 4 else (text, True)


def main() -> int:
    missed = 0
    for checks in run_parts(__doc__, overload, fairness, leaks, stopping, scaling):
        for text, holds in checks:
            print(f"  {text}{'' if holds else '   MISSED'}", flush=True)
            missed += not holds
    return min(missed, 1)


if __name__ == "__main__":
    sys.exit(main())
