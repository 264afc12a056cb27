"""The engine that fronts a Triton server: one at an address, or one of its own."""

import asyncio
import contextlib
import logging
import time
from typing import Any

from swath.config import Config, ModelConfig
from swath.errors import (
    DeadlineError,
    InvalidInputError,
    NotFoundError,
    ReplicaLostError,
    SetupError,
    UnavailableError,
)
from swath.v1.infer_pb2 import InferRequest, InferResponse
from swath_infer.triton import repository, wire
from swath_infer.triton.options import TritonOptions
from swath_infer.triton.server import TritonServer, find_wheel

try:
    import tritonclient.grpc as triton
    import tritonclient.grpc.aio as triton_aio
    from tritonclient.utils import InferenceServerException

    from swath_infer.triton.discovery import Model, find_model, find_model_async, status
    from swath_infer.triton.python_front import PythonModel
    from swath_infer.triton.shared_memory import Region
except ImportError as missing:
    raise SetupError(
        "the triton engine needs Swath's triton extra: pip install '.[triton]'"
    ) from missing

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


class TritonEngine:
    """A session lasts from Triton's description until a call fails for any cause but its prompt."""

    def __init__(self, name: str, model: ModelConfig, config: Config) -> None:
        options = TritonOptions.of(name, model)
        self._name = name
        self._triton_name = options.name or wire.triton_name(name)
        self._prompt_seconds = config.limits.prompt_seconds
        self._uses_shared_memory = options.uses_shared_memory
        self._wait_seconds = options.most_wait_seconds
        self._server: TritonServer | None = None
        self._address = options.address
        self._label = f"Triton at {options.address}" if options.address else "Triton"
        try:
            if not options.address:
                self._start_server(model.source or name, options, config)
            self._adopt(self._wait_for_model())
        except BaseException:
            if self._server:
                self._server.close()
            raise
        # A batch at work and one waiting. The rest wait in the infer stage, where jobs take turns.
        self.streams = 2 * self.info.parallel_prompts
        self._client: Any = None  # It belongs to an event loop, which this thread may not have.
        self._session: Model | None = None
        self._opening: asyncio.Task[Model] | None = None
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
        with contextlib.suppress(InferenceServerException):
            if await self._client.is_model_ready(
                self._triton_name, session.version, client_timeout=_READY_SECONDS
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

    async def _current_session(self) -> Model:
        return self._session or await asyncio.shield(self._open())

    async def _send(self, request: InferRequest, session: Model) -> InferResponse:
        try:
            return await session.infer(self._client, request, self._prompt_seconds)
        except InferenceServerException as failure:
            error = wire.find_error(failure.message() or "")
            # Another fingerprint is a SetupError: what Triton serves has to be read again.
            if error is None or isinstance(error, SetupError):
                self._drop(session)
            if error is None and status(failure) == "DEADLINE_EXCEEDED":
                late = f"{self._label} held a prompt for {self._prompt_seconds} s"
                error = DeadlineError(f"{late} (limits.prompt_seconds)")
            raise error or self._lost(failure) from None
        except SetupError:  # The same, where this process is the one to compare fingerprints.
            self._drop(session)
            raise

    def _start_server(self, source: str, options: TritonOptions, config: Config) -> None:
        wheel = find_wheel(options.install_dir, config)
        hosted = repository.hosted_model(source, options.device, options.hosted_options, config)
        self._server = TritonServer(wheel, config.scratch_dir)
        self._address = self._server.address
        models = self._server.folder / "models"
        repository.write_model(models / self._triton_name, hosted, options.device, config)
        self._server.start(models)

    def _wait_for_model(self) -> Model:
        deadline = time.monotonic() + self._wait_seconds
        with triton.InferenceServerClient(self._address, channel_args=_CHANNEL) as client:
            while True:
                try:
                    model = find_model(client, self._triton_name, _DESCRIBE_SECONDS)
                    break
                except InferenceServerException as failure:
                    if self._server and self._server.failure:
                        raise self._server.failure from None
                    if status(failure) in ("NOT_FOUND", "INVALID_ARGUMENT"):
                        raise self._not_served(failure) from None
                    if status(failure) != "UNAVAILABLE" or time.monotonic() > deadline:
                        raise self._lost(failure) from None
                time.sleep(_POLL_SECONDS)
        if self._server:
            self._server.has_served = True
        return model

    def _adopt(self, model: Model) -> None:
        if self._uses_shared_memory and not isinstance(model, PythonModel):
            raise InvalidInputError(
                f"models.{self._name}.options: shared_memory needs the Python backend, and "
                f"{self._label} has this model for the ONNX Runtime backend"
            )
        model.info.name, model.info.engine = self._name, "triton"
        self.info = model.info

    def _open(self) -> asyncio.Task[Model]:
        """The one attempt at a new session, which all who need it share."""
        if self._opening is None or self._opening.done():
            self._opening = asyncio.create_task(self._new_session())
            self._opening.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._opening

    async def _new_session(self) -> Model:
        """Waits for the engine's own Triton to come back, but not for anyone else's."""
        if self._client is None:
            self._client = triton_aio.InferenceServerClient(self._address, channel_args=_CHANNEL)
        deadline = time.monotonic() + self._wait_seconds
        while True:
            try:
                model = await find_model_async(self._client, self._triton_name, _DESCRIBE_SECONDS)
                self._adopt(model)
                await self._unregister_stale_regions()
                if self._uses_shared_memory and isinstance(model, PythonModel):
                    model.region = await self._new_region()
                self._session = model
                return model
            except InferenceServerException as failure:
                is_late = time.monotonic() > deadline
                if self._server and (is_late or status(failure) != "UNAVAILABLE"):
                    # It is frozen, or has lost its Python process, and mends neither by itself.
                    self._server.restart()
                if self._server is None or is_late:
                    raise self._lost(failure) from None
            await asyncio.sleep(_POLL_SECONDS)

    async def _new_region(self) -> Region:
        region = Region(self.streams)
        try:
            await region.register(self._client, _DESCRIBE_SECONDS)
        except InferenceServerException as failure:
            if status(failure) == "UNAVAILABLE":
                raise
            error = SetupError(
                f"{self._label} cannot use this process's /dev/shm, so set shared_memory to false "
                f"or share that folder: {failure.message()}"
            )
            logger.error("%s", error)  # Otherwise the only sign is a replica that is never ready.
            raise error from None
        return region

    def _drop(self, session: Model) -> None:
        if session is self._session:
            self._session = None
            if isinstance(session, PythonModel) and session.region:
                session.region.close()
                self._stale_regions.append(session.region.name)

    async def _unregister_stale_regions(self) -> None:
        while self._stale_regions:
            with contextlib.suppress(InferenceServerException):
                await self._client.unregister_system_shared_memory(
                    self._stale_regions.pop(), client_timeout=_READY_SECONDS
                )

    def _lost(self, failure: InferenceServerException) -> UnavailableError:
        return UnavailableError(f"{self._label} does not answer: {failure.message()}")

    def _not_served(self, failure: InferenceServerException) -> NotFoundError:
        return NotFoundError(
            f"{self._label} has no model {self._triton_name!r} written by `swath model triton`; "
            f"the option 'name' picks another ({failure.message()})"
        )
