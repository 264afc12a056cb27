"""Load-tests every service with ghz: `python -m benchmarks.load`. See docs/load-testing.md."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import Message
from google.protobuf.proto import serialize_length_prefixed
from rasterio.io import MemoryFile
from rasterio.transform import Affine

from swath.v1 import gateway_pb2_grpc, infer_pb2_grpc, preprocess_pb2_grpc
from swath.v1.gateway_pb2 import ListModelsRequest, PoolRequest, ProcessStreamRequest
from swath.v1.postprocess_pb2 import FoldRequest, FoldStart, Output
from swath.v1.preprocess_pb2 import PrepareRequest, PrepareStart
from swath.v1.raster_pb2 import RasterInput, Source
from swath.v1.request_pb2 import IOProcessorRequest
from swath.v1.stream_pb2 import End, UploadChunk
from tests.served import Service, started

ROOT = Path(__file__).parents[1]
CONFIGS = ROOT / "deploy" / "ghz"
CHIPS = 4

# Typical reflectance x 10,000 in the six bands of the flood models.
_BANDS = ("B02", "B03", "B04", "B8A", "B11", "B12")
_LAND = (950, 900, 750, 2800, 2000, 1100)
_WATER = (1100, 1000, 850, 450, 120, 70)
_STAGES = ("preprocess", "infer", "postprocess")
_WARM_UP = ("--total=8", "--concurrency=8")
# Not in the configs, since ghz ignores `total` once it has any duration.
_MOST_SECONDS = 1200
_CHUNK_BYTES = 2**20
_UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


def chip(seed: int, height: int = 512, width: int = 512) -> bytes:
    """A synthetic GeoTIFF of a river. Its noise makes it as slow to decode as real imagery."""
    rng = np.random.default_rng(seed)
    rows, columns = np.ogrid[:height, :width]
    river = np.abs(rows - height * (0.5 + 0.2 * np.sin(columns / 90 + seed))) < height / 7
    pixels = np.where(river, np.reshape(_WATER, (6, 1, 1)), np.reshape(_LAND, (6, 1, 1)))
    pixels = pixels * rng.normal(1, 0.03, pixels.shape)
    with MemoryFile() as file:
        with file.open(
            driver="GTiff",
            height=height,
            width=width,
            count=len(_BANDS),
            dtype="uint16",
            crs="EPSG:32630",
            transform=Affine(10, 0, 690_000, 0, -10, 4_220_000),
            tiled=True,
            compress="deflate",
        ) as dataset:
            dataset.write(pixels.astype(np.uint16))
            dataset.descriptions = _BANDS
        return bytes(file.read())


def requests(addresses: Mapping[str, str]) -> dict[str, Sequence[Message]]:
    """What each config sends. The stages' messages are the running pipeline's own."""
    chips = [chip(seed) for seed in range(CHIPS)]
    whole = [IOProcessorRequest(raster=RasterInput(sources=[Source(content=c)])) for c in chips]
    uploaded = IOProcessorRequest(raster=RasterInput(sources=[Source(upload=0)]))
    starts = range(0, len(chips[0]), _CHUNK_BYTES)
    chunks = [UploadChunk(data=chips[0][start : start + _CHUNK_BYTES]) for start in starts]
    with ExitStack() as stack:
        to = {
            stage: stack.enter_context(grpc.insecure_channel(address, _UNLIMITED))
            for stage, address in addresses.items()
        }
        (model,) = (
            gateway_pb2_grpc.GatewayStub(to["gateway"]).ListModels(ListModelsRequest()).models
        )
        start = PrepareStart(request=uploaded, model=model, preprocessor="raster-tiles")
        prepare = [
            PrepareRequest(start=start),
            *(PrepareRequest(chunk=chunk) for chunk in chunks),
            PrepareRequest(end=End()),
        ]
        planned, *prompted, _ = preprocess_pb2_grpc.PreprocessStub(to["preprocess"]).Prepare(
            iter(prepare)
        )
        prompts = [message.prompt for message in prompted]
        for prompt in prompts:
            prompt.infer.model = model.name
        infer = infer_pb2_grpc.InferStub(to["infer"]).Infer
        outputs = [Output(infer=infer(prompt.infer), context=prompt.context) for prompt in prompts]
    fold = FoldStart(plan=planned.plan, model=model, postprocessor="raster-mosaic")
    return {
        "process": whole,
        "process-stream": [
            ProcessStreamRequest(request=uploaded),
            *(ProcessStreamRequest(chunk=chunk) for chunk in chunks),
            ProcessStreamRequest(end=End()),
        ],
        "pool": [PoolRequest(pooling=p.infer.pooling, tensors=p.infer.tensors) for p in prompts],
        "preprocess": prepare,
        "infer": [prompt.infer for prompt in prompts],
        "postprocess": [
            FoldRequest(start=fold),
            *(FoldRequest(output=output) for output in outputs),
            FoldRequest(end=End()),
        ],
    }


def write_messages(path: Path, messages: Sequence[Message]) -> None:
    with path.open("wb") as file:
        for message in messages:
            serialize_length_prefixed(message, file)  # type: ignore[arg-type]


def run_ghz(ghz: Path, config: Path, address: str, folder: Path, flags: Sequence[str]) -> Any:
    """ghz's report, which is also left in `folder`, beside the requests that the config names."""
    report = folder / f"{config.stem}.json"
    command = [
        ghz,
        f"--config={config}",
        "--format=json",
        f"--output={report.name}",
        *flags,
        address,
    ]
    subprocess.run(command, cwd=folder, check=True, timeout=_MOST_SECONDS)  # type: ignore[arg-type]
    return json.loads(report.read_bytes())


def problem(report: Any) -> str:
    """ghz exits with 0 however many calls fail, and counts them in its rate."""
    statuses = report.get("statusCodeDistribution") or {}
    if set(statuses) == {"OK"}:
        return ""
    return f"{statuses or 'no call was made'} {'; '.join(report.get('errorDistribution') or ())}"


def row(report: Any) -> str:
    """Calls, rate, p50 and p99."""
    p50, p99 = np.percentile([call["latency"] / 1e6 for call in report["details"]], [50, 99])
    return f"{report['count']:7d} {report['rps']:9.1f} {p50:9.1f} {p99:9.1f}"


@contextmanager
def pipeline(model: str) -> Iterator[dict[str, str]]:
    """The four services on loopback, with the processing cache off: their addresses by stage."""
    config = {"models": {model: {}}, "limits": {"cache_bytes": 0}}
    with TemporaryDirectory() as folder:
        behind = [Service(folder, stage, config) for stage in _STAGES]
        with started(*behind):
            addresses = {service.name: service.address for service in behind}
            stages = {stage: {"address": address} for stage, address in addresses.items()}
            with Service(folder, "gateway", {"stages": stages}) as gateway:
                yield addresses | {"gateway": gateway.address}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="water-index")
    parser.add_argument("--ghz", type=Path, default=ROOT / ".tools/bin/ghz")
    parser.add_argument("--output", type=Path, default=ROOT / "out/load")
    parser.add_argument("--total", type=int, help="calls to each method")
    parser.add_argument("--concurrency", type=int, help="calls in flight")
    options = parser.parse_args(arguments)
    if not options.ghz.is_file():
        parser.error(f"there is no {options.ghz}: make load installs it")
    chosen = [f"--{n}={v}" for n in ("total", "concurrency") if (v := getattr(options, n))]
    ghz, folder = options.ghz.resolve(), options.output.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    failed = False
    with pipeline(options.model) as addresses:
        print(f"{options.model}, synthetic 512 px chips of six bands, no cache, on loopback")
        print(f"{'':36}{'calls':>7} {'calls/s':>9} {'p50 ms':>9} {'p99 ms':>9}")
        for name, messages in requests(addresses).items():
            write_messages(folder / f"{name}.bin", messages)
            address = addresses.get(name, addresses["gateway"])
            for flags in (_WARM_UP, chosen):
                report = run_ghz(ghz, CONFIGS / f"{name}.yaml", address, folder, flags)
                if failure := problem(report):
                    break
            failed |= bool(failure)
            figures = f"FAILED {failure}" if failure else row(report)
            print(f"{report['options']['call']:36}{figures}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
