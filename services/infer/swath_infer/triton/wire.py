"""What passes between the engine and the model that Triton hosts.

A prompt travels as one tensor of bytes, its serialized `InferRequest`, and comes back likewise.
So every task and every kind of model fits one Triton config, and errors need only a prefix.
"""

import re

from swath.errors import SwathError, error_for_status

REQUEST = "request"
RESPONSE = "response"
# In place of a request, asks for the `ModelInfo`. No protobuf message starts with a zero byte.
DESCRIBE = b"\0"

_ERROR = re.compile(r"swath-error (\w+): (.*)")


def error_text(error: SwathError) -> str:
    return f"swath-error {error.status}: {error.message}"


def find_error(text: str) -> SwathError | None:
    """The error that `error_text` was given, from a message or a log line that quotes it."""
    found = _ERROR.search(text)
    return error_for_status(found[1])(found[2]) if found else None


def part_name(name: str, part: str) -> str:
    """For the ONNX Runtime backend, each of a built model's graphs is a model of its own."""
    return f"{name}.{part}"


def triton_name(name: str) -> str:
    """A model's name as Triton takes it: also the name of a folder, and part of a shell command."""
    last_part = name.rstrip("/").rpartition("/")[2]
    return re.sub(r"[^A-Za-z0-9_.-]", "_", last_part).strip(".-") or "model"
