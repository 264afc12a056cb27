"""The model that Triton's Python backend hosts: any embedded engine, behind the dynamic batcher.

This module can be imported only inside Triton.
"""

import ctypes
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton  # type: ignore[import-not-found]
from google.protobuf.message import DecodeError

from swath.errors import AbortedError, InvalidInputError, SwathError, blame
from swath.plugins import Engine, RemoteEngine
from swath.v1.infer_pb2 import InferRequest
from swath.v1.model_pb2 import ModelInfo
from swath_infer import catalog, execution
from swath_infer.triton import repository, wire

_set_destructor = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetDestructor", ctypes.pythonapi)
)


class HostedModel:
    folder: Path
    """The model's version folder; set by the repository's model.py."""

    @classmethod
    def auto_complete_config(cls, config: Any) -> Any:
        """Size Triton's batches to what the engine runs at once on this machine.

        With any other size, part of the engine idles in every batch. Triton asks in a process of
        its own, so this loads the model once more; a `max_batch_size` in config.pbtxt spares that.
        """
        if not config.as_dict().get("max_batch_size"):
            with _reported():
                engine = _open_engine(cls.folder, gpu=0)
                config.set_max_batch_size(engine.max_batch * engine.streams)
                engine.close()
        return config

    def initialize(self, arguments: dict[str, str]) -> None:
        with _reported():
            self._engine = _open_engine(self.folder, int(arguments["model_instance_device_id"]))
            execution.warm_up(self._engine)
        self._threads = ThreadPoolExecutor(self._engine.streams)
        config = json.loads(arguments["model_config"])
        instances = sum(
            group["count"] * (len(group.get("gpus", ())) or 1) for group in config["instance_group"]
        )
        info = ModelInfo()
        info.CopyFrom(self._engine.info)
        info.parallel_prompts = config["max_batch_size"] * instances
        self._description = info.SerializeToString()

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        answers: list[Any] = [self._read(request) for request in requests]
        waiting = [at for at, answer in enumerate(answers) if isinstance(answer, InferRequest)]
        size = self._engine.max_batch
        batches = [waiting[start : start + size] for start in range(0, len(waiting), size)]

        def run(batch: list[int]) -> None:
            results = execution.answer(self._engine, [answers[at] for at in batch])
            for at, result in zip(batch, results, strict=True):
                answers[at] = (
                    result if isinstance(result, SwathError) else result.SerializeToString()
                )

        list(self._threads.map(run, batches))
        return [_respond(answer) for answer in answers]

    def finalize(self) -> None:
        self._threads.shutdown()
        self._engine.close()

    def _read(self, request: Any) -> InferRequest | bytes | SwathError:
        """The prompt in a request, or else its answer."""
        if request.is_cancelled():  # Triton hands these over all the same.
            return AbortedError("the prompt was cancelled")
        # Not `as_numpy`: a backend built against numpy 1 gives wrong values under numpy 2.
        data = np.from_dlpack(triton.get_input_tensor_by_name(request, wire.REQUEST)).ravel().data
        if data == wire.DESCRIBE:
            return self._description
        try:
            return InferRequest.FromString(data)  # type: ignore[arg-type]
        except DecodeError:
            return InvalidInputError(f"{wire.REQUEST!r} must hold a swath.v1.InferRequest")


def _open_engine(folder: Path, gpu: int) -> Engine:
    name, model, config = repository.read_model(folder, gpu)
    engine = catalog.open_engine(name, model, config)
    assert not isinstance(engine, RemoteEngine)
    return engine


@contextmanager
def _reported() -> Iterator[None]:
    """Puts a failure to load into Triton's log in the form that `wire.find_error` reads."""
    try:
        with blame(""):
            yield
    except SwathError as error:
        raise triton.TritonModelException(wire.error_text(error)) from None


def _respond(answer: bytes | SwathError) -> Any:
    if isinstance(answer, SwathError):
        return triton.InferenceResponse(error=triton.TritonError(wire.error_text(answer)))
    # Not `Tensor(name, array)`, which under numpy 2 sends nothing. DLPack needs a writable array.
    capsule = np.frombuffer(bytearray(answer), np.uint8)[None].__dlpack__()
    tensor = triton.Tensor.from_dlpack(wire.RESPONSE, capsule)
    # Triton has taken the array over, but marks that in a way that numpy's destructor complains of.
    _set_destructor(capsule, None)
    return triton.InferenceResponse([tensor])
