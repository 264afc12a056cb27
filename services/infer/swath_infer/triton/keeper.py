"""Runs Triton, and cleans up after it however it or its owner ends.

    python keeper.py FOLDER SHARED_MEMORY_PREFIX COMMAND...

The owner holds the other end of standard input, which the kernel closes even on `kill -9`. Triton
by itself would outlive its owner, and leaves files in /dev/shm whenever it is killed.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def _die_with_keeper() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def remove_shared_memory(prefix: str) -> None:
    for path in Path("/dev/shm").glob(f"{prefix}*"):
        path.unlink(missing_ok=True)


def main(folder: str, prefix: str, *command: str) -> None:
    triton = subprocess.Popen(
        command, cwd=folder, stdin=subprocess.DEVNULL, process_group=0, preexec_fn=_die_with_keeper
    )
    owner_gone = threading.Event()

    def kill(*_: object) -> None:
        # Triton keeps nothing worth a clean exit. Its group holds the Python backend's processes.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(triton.pid, signal.SIGKILL)

    def watch_owner() -> None:
        os.read(0, 1)
        owner_gone.set()
        kill()

    signal.signal(signal.SIGTERM, kill)
    threading.Thread(target=watch_owner, daemon=True).start()
    triton.wait()
    kill()
    remove_shared_memory(prefix)
    if owner_gone.is_set():
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
