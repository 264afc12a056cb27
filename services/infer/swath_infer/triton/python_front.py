"""Prompts for the Python backend, which takes each one whole, as a tensor of bytes."""

import contextlib
from typing import Any

import numpy as np
import tritonclient.grpc as triton

from swath.v1.infer_pb2 import InferRequest, InferResponse
from swath.v1.model_pb2 import ModelInfo
from swath_infer.triton import wire
from swath_infer.triton.shared_memory import Region


class PythonModel:
    """A model, as its answer to `wire.DESCRIBE` describes it."""

    version = ""  # Whichever Triton serves: the hosted engine compares fingerprints itself.

    def __init__(self, triton_name: str, description: Any) -> None:
        self.triton_name = triton_name
        self.info = ModelInfo.FromString(_output(description))
        self.region: Region | None = None

    async def infer(self, client: Any, request: InferRequest, timeout: float) -> InferResponse:
        """A failed call is raised as Triton's client raised it."""
        data, region = request.SerializeToString(), self.region
        with region.holding(data) if region else contextlib.nullcontext() as offset:
            tensors = inputs(data, region, offset)
            result = await client.infer(self.triton_name, tensors, client_timeout=timeout)
        return InferResponse.FromString(_output(result))


def inputs(data: bytes, region: Region | None = None, offset: int | None = None) -> list[Any]:
    tensor = triton.InferInput(wire.REQUEST, [1, len(data)], "UINT8")
    if region is None or offset is None:
        tensor.set_data_from_numpy(np.frombuffer(data, np.uint8)[None])
    else:
        tensor.set_shared_memory(region.name, len(data), offset)
    return [tensor]


def _output(result: Any) -> bytes:
    data: bytes = result.get_response().raw_output_contents[0]
    return data
