"""The rendered manifests, and the programs that `make tools` installs."""

import functools
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
OVERLAYS = ("cpu", "gpu")
STAGES = ("gateway", "preprocess", "infer", "postprocess")


def tool(name):
    found = [
        path
        for path in (ROOT / ".tools" / bin / name for bin in ("bin", "k8s/bin"))
        if path.exists()
    ]
    assert found, f"{name} is missing: run make tools"
    return str(found[0])


@functools.cache
def build(folder):
    """Every object of a kustomization, by kind and name."""
    text = subprocess.check_output([tool("kustomize"), "build", folder])
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(text)}


def overlay(name):
    return build(ROOT / "deploy/k8s/overlays" / name)


def pod_of(objects, stage):
    return objects["Deployment", f"swath-{stage}"]["spec"]["template"]


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def running(command, log, **options):
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def wait_until(is_ready, process, log):
    """Polls, for two minutes at most, for as long as the process lives."""
    for _ in range(1200):
        if is_ready():
            return
        try:
            process.wait(0.1)
        except subprocess.TimeoutExpired:
            continue
        break
    raise AssertionError(f"{process.args[0]} did not get ready:\n{log.read_text()[-3000:]}")
