"""What the orchestrator asks of a stage, whether it is in this process or behind gRPC.

Stages speak in the contract's messages either way, so a plugin cannot tell one from the other.
A local stage is a class in the entry-point group `swath.stages`, made from `(config, access)`.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from pathlib import Path
from typing import Protocol

from swath.v1.infer_pb2 import InferRequest, InferResponse
from swath.v1.model_pb2 import ModelInfo
from swath.v1.postprocess_pb2 import FoldRequest, FoldResponse
from swath.v1.preprocess_pb2 import PrepareResponse, PrepareStart

STAGES = "swath.stages"


class Stage(Protocol):
    async def start(self) -> None:
        """Get ready for work, or raise why not."""

    async def close(self) -> None:
        """End whatever was started. It is safe after a failed `start`."""


class PreprocessStage(Stage, Protocol):
    def prepare(
        self, start: PrepareStart, uploads: Sequence[Path]
    ) -> AsyncGenerator[PrepareResponse, None]:
        """A plan, the prompts and an end."""


class InferStage(Stage, Protocol):
    @property
    def replica_count(self) -> int: ...

    async def models(self, wanted: str = "") -> Sequence[ModelInfo]:
        """What is served. A stage in a user's own process first loads `wanted`, if it can."""

    async def infer(self, request: InferRequest) -> InferResponse: ...


class PostprocessStage(Stage, Protocol):
    def fold(self, requests: AsyncIterator[FoldRequest]) -> AsyncGenerator[FoldResponse, None]:
        """Given a start, the outputs and an end: the result files' chunks and the response."""
