"""Each way in which a user can have a case mapped, at the default settings."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import grpc
import requests

import swath
from benchmarks.cases import MODELS, Case
from benchmarks.parts import NO_CACHE
from swath.v1.gateway_pb2_grpc import GatewayStub
from swath.v1.raster_pb2 import RasterInput, RasterOutputs, Source
from swath.v1.request_pb2 import IOProcessorRequest
from tests.served import WITH_DOUBLES, serve
from tests.servers import FileServer

Interface = Callable[[Case], object]

_ON_TRITON = {"on-triton": {"source": "water-index", "engine": "triton"}}


def takes(interface: str, case: Case) -> bool:
    """`/pooling` makes only a map, and Triton's Python does not see the many-class stand-in."""
    if interface == "Triton":
        return case.model == "water-index"
    return interface != "HTTP" or not case.outputs


@contextmanager
def interfaces(files: FileServer, scratch: Path) -> Iterator[dict[str, Interface]]:
    """The servers read a case by its path or URL, except that the streaming call uploads a file."""
    sys.path.append(WITH_DOUBLES["PYTHONPATH"])
    allow = {"paths": [str(files.folder), str(scratch)], "urls": [files.url], "overwrite": True}
    config = {"models": MODELS | _ON_TRITON, "allow": allow, **NO_CACHE}
    with ExitStack() as stack:
        server = stack.enter_context(serve(scratch, [], config, ["--http-port", 0], WITH_DOUBLES))
        client = stack.enter_context(server.client())
        gateway = GatewayStub(stack.enter_context(grpc.insecure_channel(server.address)))
        session = stack.enter_context(requests.Session())
        session.trust_env = False
        pipeline = stack.enter_context(
            swath.Pipeline(swath.load_config(None, models=MODELS, **NO_CACHE))
        )

        def run(runner: swath.Client | swath.Pipeline, case: Case) -> object:
            outputs: dict[str, Any] = {kind: scratch / name for kind, name in case.outputs.items()}
            source = case.url or case.path
            return runner.run(source, scratch / "map.tif", model=case.model, **outputs)

        def unary(case: Case, model: str) -> object:
            source = Source(url=case.url) if case.url else Source(path=str(case.path))
            outputs: dict[str, Any] = dict.fromkeys(case.outputs, True)
            names = {"map": "map.tif", **case.outputs}
            request = IOProcessorRequest(
                model=model,
                raster=RasterInput(sources=[source], outputs=RasterOutputs(**outputs)),
                destinations={kind: str(scratch / name) for kind, name in names.items()},
            )
            return gateway.Process(request)

        def post(case: Case) -> None:
            data = {
                "data": case.url or str(case.path),
                "data_format": "url" if case.url else "path",
            }
            url = f"http://{server.addresses['gateway']['http']}/pooling"
            session.post(url, json={"model": case.model, "data": data}).raise_for_status()

        yield {
            "CLI": lambda case: case.run(scratch),
            "Python": lambda case: run(pipeline, case),
            "unary": lambda case: unary(case, case.model),
            "stream": lambda case: run(client, case),
            "HTTP": post,
            "Triton": lambda case: unary(case, "on-triton"),
        }
