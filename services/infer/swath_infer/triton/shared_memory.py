"""Hands prompts to a Triton on this machine through /dev/shm, in place of its socket."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tritonclient.grpc.aio import InferenceServerClient

from swath.errors import ExhaustedError

# Holds a 512 px tile of 13 float32 bands. Only the pages that are written cost memory.
SLOT_BYTES = 16 * 2**20


class Region:
    """A slot for each prompt that is at Triton.

    Only prompts go this way. Triton may still be at work on a cancelled one when its slot is used
    again: reading the wrong prompt then harms nobody, but writing an output there would.
    """

    def __init__(self, slots: int) -> None:
        self.name = f"swath-prompts-{secrets.token_hex(8)}"
        self._size_bytes = slots * SLOT_BYTES
        self._free = list(range(0, self._size_bytes, SLOT_BYTES))
        self._path = Path("/dev/shm", self.name)
        self._path.touch(0o600, exist_ok=False)
        self._file = self._path.open("r+b", buffering=0)
        self._file.truncate(self._size_bytes)

    async def register(self, client: InferenceServerClient, timeout: float) -> None:
        """The file is unlinked once Triton has mapped it, so that no crash can leave it behind."""
        try:
            await client.register_system_shared_memory(
                self.name, f"/{self.name}", self._size_bytes, client_timeout=timeout
            )
        except BaseException:
            self.close()
            raise
        finally:
            self._path.unlink()

    @contextmanager
    def holding(self, data: bytes) -> Iterator[int | None]:
        """The offset at which `data` lies meanwhile, or None if there is no slot for it."""
        if len(data) > SLOT_BYTES or not self._free or self._file.closed:
            yield None
            return
        offset = self._free.pop()
        try:
            self._write(data, offset)
            yield offset
        finally:
            self._free.append(offset)

    def _write(self, data: bytes, offset: int) -> None:
        # Through a memory map, a full /dev/shm would be a SIGBUS.
        try:
            if os.pwrite(self._file.fileno(), data, offset) == len(data):
                return
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        raise ExhaustedError("/dev/shm is full: enlarge it, or set shared_memory to false")

    def close(self) -> None:
        """Frees the pages when Triton, too, has let go of them."""
        self._file.close()
