"""ghz and grpcurl, which know the services through reflection alone."""

import base64
import json
import subprocess

import numpy as np
import pytest
from rasterio.io import MemoryFile

from benchmarks import load
from swath.v1.gateway_pb2 import ProcessStreamRequest
from swath.v1.request_pb2 import IOProcessorRequest
from tests.deploy.manifests import tool
from tests.served import serve

pytestmark = pytest.mark.external


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("served")) as service:
        yield service


def read(content):
    with MemoryFile(content) as file, file.open() as dataset:
        return dataset.read()


def test_grpcurl_maps_a_chip(served):
    chip = load.chip(seed=3)
    request = {"raster": {"sources": [{"content": base64.b64encode(chip).decode()}]}}
    command = [tool("grpcurl"), "-plaintext", "-d", "@", served.address, "swath.v1.Gateway/Process"]
    response = json.loads(subprocess.check_output(command, input=json.dumps(request), text=True))
    _, green, _, _, swir, _ = read(chip)
    (classes,) = read(base64.b64decode(response["files"]["map"]["content"]))
    assert 0.1 < classes.mean() < 0.9
    np.testing.assert_array_equal(classes, green > swir)


def test_the_load_test_runs_every_config(tmp_path, capsys):
    arguments = ["--ghz", tool("ghz"), "--output", str(tmp_path), "--total", "16"]
    assert load.main(arguments) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert len({row[0] for row in rows}) == len(list(load.CONFIGS.iterdir())) == 6
    assert all(calls == "16" and float(p99) >= float(p50) > 0 for _, calls, _, p50, p99 in rows)


@pytest.mark.parametrize("name", ["process", "process-stream"])
def test_failed_calls_fail_the_load_test(served, tmp_path, name):
    request = IOProcessorRequest(model="missing", raster={"sources": [{"content": b"x"}]})
    message = request if name == "process" else ProcessStreamRequest(request=request)
    load.write_messages(tmp_path / f"{name}.bin", [message])
    config = load.CONFIGS / f"{name}.yaml"
    report = load.run_ghz(tool("ghz"), config, served.address, tmp_path, ["--total=8"])
    assert "'NotFound': 8" in load.problem(report)
