"""The engine that fronts a Triton server: one at an address, or one of its own."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field, JsonValue, NonNegativeFloat, ValidationError

from swath.config import Config, ModelConfig, Section, describe_invalid
from swath.errors import (
    DeadlineError,
    InvalidInputError,
    NotFoundError,
    ReplicaLostError,
    SetupError,
    SwathError,
    UnavailableError,
)
from swath.v1.infer_pb2 import InferRequest, InferResponse
from swath.v1.model_pb2 import ModelInfo
from swath_infer.triton import repository, wire
from swath_infer.triton.onnx_wire import DESCRIPTION
from swath_infer.triton.server import TritonServer, find_wheel

try:
    import tritonclient.grpc as triton
    import tritonclient.grpc.aio as triton_aio
    from tritonclient.utils import InferenceServerException

    from swath_infer.triton.shared_memory import Region
except ImportError as missing:
    raise SetupError(
        "the triton engine needs Swath's triton extra: pip install '.[triton]'"
    ) from missing

if TYPE_CHECKING:
    from swath_infer.triton.onnx_front import OnnxModel

logger = logging.getLogger(__name__)

_CHANNEL = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # By default gRPC waits up to two minutes before it tries a lost server again.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
]
_POLL_SECONDS = 0.05
_READY_SECONDS = 2
# A description waits its turn behind a batch, which on a CPU can take a while.
_DESCRIBE_SECONDS = 60


class TritonOptions(Section):
    address: str = ""
    """A running Triton's gRPC `host:port`. Without it, the engine starts its own."""
    name: str = ""
    """The model's name in that Triton; by default, the name that it is served under."""
    shared_memory: bool | None = None
    """Hand prompts over in /dev/shm; by default, only to the engine's own Triton."""
    wait_seconds: NonNegativeFloat | None = None
    """How long Triton may take to load the model: by default 5 at an address, and otherwise 900."""
    install_dir: Path | None = None
    """The folder that the nvidia-pytriton wheel was installed into."""
    device: repository.Device = "cpu"
    hosted_options: dict[str, JsonValue] = Field(default_factory=dict)
    """The options of the engine inside Triton."""


@dataclass(frozen=True)
class _Session:
    """A Triton that has answered. It lasts until a call fails for any cause but its prompt."""

    region: Region | None
    onnx: "OnnxModel | None" = None
    """Set if the model is one for the ONNX Runtime backend."""


class TritonEngine:
    def __init__(self, name: str, model: ModelConfig, config: Config) -> None:
        options = _read_options(name, model)
        self._name = name
        self._triton_name = options.name or wire.triton_name(name)
        self._encoder_name = wire.part_name(self._triton_name, "encoder")
        self._prompt_seconds = config.limits.prompt_seconds
        self._use_shared_memory = _or(options.shared_memory, not options.address)
        self._wait_seconds = _or(options.wait_seconds, 5 if options.address else 900)
        self._server: TritonServer | None = None
        self._address = options.address
        self._label = f"Triton at {options.address}" if options.address else "Triton"
        try:
            if not options.address:
                self._start_server(model.source or name, options, config)
            self._adopt(self._wait_for_description())
        except BaseException:
            if self._server:
                self._server.close()
            raise
        # A batch at work and one waiting. The rest wait in the infer stage, where jobs take turns.
        self.streams = 2 * self.info.parallel_prompts
        self._client: Any = None  # It belongs to an event loop, which this thread may not have.
        self._session: _Session | None = None
        self._opening: asyncio.Task[_Session] | None = None
        self._stale_regions: list[str] = []

    async def infer(self, request: InferRequest) -> InferResponse:
        """A prompt that finds Triton lost is sent once more, if it can be reached again."""
        session = await self._current_session()
        try:
            return await self._send(request, session)
        except UnavailableError as error:
            if session is self._session:  # The model's own error.
                raise
            lost = error.message
        try:
            return await self._send(request, await self._current_session())
        except UnavailableError:
            # The prompt may be what ends Triton, so it must not be offered to every replica.
            raise ReplicaLostError(lost) from None

    async def is_ready(self) -> bool:
        if self._session is None:
            await asyncio.wait([self._open()], timeout=_READY_SECONDS)
        if (session := self._session) is None:
            return False
        version = session.onnx.version if session.onnx else ""
        with contextlib.suppress(InferenceServerException):
            if await self._client.is_model_ready(
                self._triton_name, version, client_timeout=_READY_SECONDS
            ):
                return True
        self._drop(session)
        return False

    async def aclose(self) -> None:
        try:
            if self._opening:
                self._opening.cancel()
                await asyncio.wait([self._opening])
            if self._session:
                self._drop(self._session)
            if self._client:
                await self._unregister_stale_regions()
                await self._client.close()
        finally:
            if self._server:
                await asyncio.to_thread(self._server.close)

    async def _current_session(self) -> _Session:
        return self._session or await asyncio.shield(self._open())

    async def _send(self, request: InferRequest, session: _Session) -> InferResponse:
        try:
            if session.onnx:
                return await session.onnx.infer(self._client, request, self._prompt_seconds)
            data = request.SerializeToString()
            answer = await self._call(data, session.region, self._prompt_seconds)
        except InferenceServerException as failure:
            error = wire.find_error(failure.message() or "")
            # Another fingerprint is a SetupError: what Triton serves has to be read again.
            if error is None or isinstance(error, SetupError):
                self._drop(session)
            if error is None and _status(failure) == "DEADLINE_EXCEEDED":
                late = f"{self._label} held a prompt for {self._prompt_seconds} s"
                error = DeadlineError(f"{late} (limits.prompt_seconds)")
            raise error or self._lost(failure) from None
        except SetupError:  # The same, where this process is the one to compare fingerprints.
            self._drop(session)
            raise
        return InferResponse.FromString(answer)

    def _start_server(self, source: str, options: TritonOptions, config: Config) -> None:
        wheel = find_wheel(options.install_dir, config)
        hosted = repository.hosted_model(source, options.device, options.hosted_options, config)
        self._server = TritonServer(wheel, config.scratch_dir)
        self._address = self._server.address
        models = self._server.folder / "models"
        repository.write_model(models / self._triton_name, hosted, options.device, config)
        self._server.start(models)

    def _wait_for_description(self) -> "bytes | OnnxModel":
        deadline = time.monotonic() + self._wait_seconds
        with triton.InferenceServerClient(self._address, channel_args=_CHANNEL) as client:
            while True:
                try:
                    result = client.infer(
                        self._triton_name, _inputs(wire.DESCRIBE), client_timeout=_DESCRIBE_SECONDS
                    )
                    break
                except InferenceServerException as failure:
                    if self._server and self._server.failure:
                        raise self._server.failure from None
                    if self._may_be_onnx(failure):
                        with contextlib.suppress(InferenceServerException):
                            encoder = client.get_model_config(
                                self._encoder_name, client_timeout=_DESCRIBE_SECONDS
                            )
                            if model := self._onnx_model(encoder.config):
                                return model
                    if _status(failure) != "UNAVAILABLE":
                        raise self._not_served(failure) from None
                    if time.monotonic() > deadline:
                        raise self._lost(failure) from None
                time.sleep(_POLL_SECONDS)
        if self._server:
            self._server.has_served = True
        return _output(result)

    async def _describe(self) -> "bytes | OnnxModel":
        try:
            return await self._call(wire.DESCRIBE, None, _DESCRIBE_SECONDS)
        except InferenceServerException as failure:
            if self._may_be_onnx(failure):
                encoder = await self._client.get_model_config(
                    self._encoder_name, client_timeout=_DESCRIBE_SECONDS
                )
                if model := self._onnx_model(encoder.config):
                    return model
            raise

    def _may_be_onnx(self, failure: InferenceServerException) -> bool:
        """Such a model takes tensors, so it refuses the request for a description."""
        return self._server is None and _status(failure) == "INVALID_ARGUMENT"

    def _onnx_model(self, encoder: Any) -> "OnnxModel | None":
        if DESCRIPTION not in encoder.parameters:
            return None
        if self._use_shared_memory:
            raise InvalidInputError(
                f"models.{self._name}.options: shared_memory needs the Python backend, and "
                f"{self._label} has this model for the ONNX Runtime backend"
            )
        from swath_infer.triton.onnx_front import OnnxModel  # It loads OpenVINO.

        return OnnxModel(self._name, self._triton_name, encoder)

    def _adopt(self, model: "bytes | OnnxModel") -> None:
        info = ModelInfo.FromString(model) if isinstance(model, bytes) else model.info
        info.name, info.engine = self._name, "triton"
        self.info = info

    def _open(self) -> "asyncio.Task[_Session]":
        """The one attempt at a new session, which all who need it share."""
        if self._opening is None or self._opening.done():
            self._opening = asyncio.create_task(self._new_session())
            self._opening.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._opening

    async def _new_session(self) -> _Session:
        """Waits for the engine's own Triton to come back, but not for anyone else's."""
        if self._client is None:
            self._client = triton_aio.InferenceServerClient(self._address, channel_args=_CHANNEL)
        deadline = time.monotonic() + self._wait_seconds
        while True:
            try:
                self._adopt(model := await self._describe())
                await self._unregister_stale_regions()
                onnx = None if isinstance(model, bytes) else model
                self._session = _Session(await self._new_region(), onnx)
                return self._session
            except InferenceServerException as failure:
                is_late = time.monotonic() > deadline
                if self._server and (is_late or _status(failure) != "UNAVAILABLE"):
                    # It is frozen, or has lost its Python process, and mends neither by itself.
                    self._server.restart()
                if self._server is None or is_late:
                    raise self._lost(failure) from None
            await asyncio.sleep(_POLL_SECONDS)

    async def _new_region(self) -> Region | None:
        if not self._use_shared_memory:
            return None
        region = Region(self.streams)
        try:
            await region.register(self._client, _DESCRIBE_SECONDS)
        except InferenceServerException as failure:
            if _status(failure) == "UNAVAILABLE":
                raise
            error = SetupError(
                f"{self._label} cannot use this process's /dev/shm, so set shared_memory to false "
                f"or share that folder: {failure.message()}"
            )
            logger.error("%s", error)  # Otherwise the only sign is a replica that is never ready.
            raise error from None
        return region

    def _drop(self, session: _Session) -> None:
        if session is self._session:
            self._session = None
            if session.region:
                session.region.close()
                self._stale_regions.append(session.region.name)

    async def _unregister_stale_regions(self) -> None:
        while self._stale_regions:
            with contextlib.suppress(InferenceServerException):
                await self._client.unregister_system_shared_memory(
                    self._stale_regions.pop(), client_timeout=_READY_SECONDS
                )

    async def _call(self, data: bytes, region: Region | None, timeout: float) -> bytes:
        with region.holding(data) if region else contextlib.nullcontext() as offset:
            inputs = _inputs(data, region, offset)
            return _output(
                await self._client.infer(self._triton_name, inputs, client_timeout=timeout)
            )

    def _lost(self, failure: InferenceServerException) -> UnavailableError:
        return UnavailableError(f"{self._label} does not answer: {failure.message()}")

    def _not_served(self, failure: InferenceServerException) -> SwathError:
        if _status(failure) not in ("NOT_FOUND", "INVALID_ARGUMENT"):
            return self._lost(failure)
        return NotFoundError(
            f"{self._label} has no model {self._triton_name!r} written by `swath model triton`; "
            f"the option 'name' picks another ({failure.message()})"
        )


def _read_options(name: str, model: ModelConfig) -> TritonOptions:
    try:
        options = TritonOptions.model_validate(model.options)
    except ValidationError as error:
        problem = describe_invalid(error, TritonOptions)
        raise InvalidInputError(f"models.{name}.options: {problem}") from None
    unused = {"install_dir", "device", "hosted_options"} if options.address else {"name"}
    if given := unused & options.model_fields_set:
        case = "with" if options.address else "without"
        raise InvalidInputError(f"models.{name}.options: {min(given)} has no effect {case} address")
    return options


def _or(value: Any, default: Any) -> Any:
    return default if value is None else value


def _status(failure: InferenceServerException) -> str:
    return str(failure.status()).removeprefix("StatusCode.")


def _inputs(data: bytes, region: Region | None = None, offset: int | None = None) -> list[Any]:
    tensor = triton.InferInput(wire.REQUEST, [1, len(data)], "UINT8")
    if region is None or offset is None:
        tensor.set_data_from_numpy(np.frombuffer(data, np.uint8)[None])
    else:
        tensor.set_shared_memory(region.name, len(data), offset)
    return [tensor]


def _output(result: Any) -> bytes:
    data: bytes = result.get_response().raw_output_contents[0]
    return data
