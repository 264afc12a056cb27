"""Real services for tests and benchmarks, each a process on free loopback ports."""

import itertools
import re
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

import swath

SWATH = [sys.executable, "-m", "swath_cli"]
_numbers = itertools.count()


def wait_until(condition, seconds=30):
    """Poll for something that another process does, and give the condition's value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out waiting"
        time.sleep(0.02)
    return value


def run_swath(*arguments, **options):
    command = [*SWATH, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


class Service:
    """`swath serve NAME`. Use it in `with`, which waits until it is ready."""

    def __init__(self, folder, name="all", config=None, arguments=(), env=None):
        stem = Path(folder) / f"{name}-{next(_numbers)}"
        self.scratch = Path(f"{stem}-scratch")
        self.scratch.mkdir()
        self.config = {"scratch_dir": str(self.scratch), **(config or {})}
        self.config["server"] = {"port": 0, "metrics_port": 0, **self.config.get("server", {})}
        stem.with_suffix(".yaml").write_text(yaml.safe_dump(self.config))
        self.name = "gateway" if name == "all" else name
        self.addresses = {}
        self._log = stem.with_suffix(".log")
        command = [*SWATH, "serve", name, "--config", f"{stem}.yaml", *map(str, arguments)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=log, text=True, env=env
            )

    def __enter__(self):
        try:
            while self.name not in self.addresses:
                line = self.process.stdout.readline()
                assert line, f"it did not start:\n{self.log}"
                if ready := re.fullmatch(r"(\w+) is ready: (.*)\n", line):
                    self.addresses[ready[1]] = dict(at.split() for at in ready[2].split(", "))
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def address(self):
        return self.addresses[self.name]["grpc"]

    @property
    def log(self):
        return self._log.read_text()

    def client(self, **options):
        return swath.Client(self.address, **options)

    def processes(self):
        """This process and all that it has started."""
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def child(self, stage):
        return next(p for p in self.processes()[1:] if stage in p.cmdline())

    def metric(self, name, of=None, **labels):
        """The sum of the samples that have these labels, in this service or its child `of`."""
        address = self.addresses[of or self.name]["metrics"]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{address}/metrics", timeout=30) as reply:
            families = list(text_string_to_metric_families(reply.read().decode()))
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def stop(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
            self.process.kill()
        self.process.wait()
        self.process.stdout.close()


def serve(folder, models=("water-index",), config=None, arguments=(), env=None):
    """`swath serve all`: a supervisor and the four services."""
    config = {"models": {str(name): {} for name in models}, **(config or {})}
    return Service(folder, "all", config, arguments, env)


@contextmanager
def started(*services):
    """Wait for services that are starting side by side, and stop them all at the end."""
    with ExitStack() as stack:
        for service in services:
            stack.callback(service.stop)
        yield [service.__enter__() for service in services]


def addresses_of(**stages):
    """The `stages` section of a config, given lists of services."""
    return {name: {"address": [s.address for s in replicas]} for name, replicas in stages.items()}
