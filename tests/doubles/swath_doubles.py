"""Plugins that stand in for slow and wide models, and for third parties' good and bad ones."""

import os
import time
from pathlib import Path

from google.protobuf.struct_pb2 import Struct

from swath.config import ModelConfig
from swath.plugins import Folded, Plan


class WaitingEngine:
    """water-index, but each tile takes `seconds`, and none starts while the file `gate` exists."""

    max_batch = streams = 1

    def __init__(self, name, model, config):
        from swath_infer.engines.water_index import WaterIndexEngine

        self._engine = WaterIndexEngine(name, ModelConfig(source="water-index"), config)
        self._options = model.options
        self.info = self._engine.info
        self.info.fingerprint = model.options.get("fingerprint", self.info.fingerprint)

    def run(self, pooling, batch):
        if "fatal" in pooling.parameters:
            os._exit(9)
        while "gate" in self._options and Path(self._options["gate"]).exists():
            time.sleep(0.01)
        done = time.monotonic() + self._options.get("seconds", 0)
        outputs = self._engine.run(pooling, batch)
        time.sleep(max(done - time.monotonic(), 0))
        return outputs

    def close(self):
        self._engine.close()


class PaintingEngine(WaitingEngine):
    """Gives every tile the same patches of `classes` classes, so only postprocess takes time."""

    def __init__(self, name, model, config):
        import numpy as np

        super().__init__(name, model, config)
        count = model.options["classes"]
        self.info.raster.classes[:] = [f"class {number}" for number in range(count)]
        coarse = np.random.default_rng(0).normal(0, 3, (count, 32, 32)).astype(np.float32)
        scores = coarse.repeat(16, 1).repeat(16, 2)
        self._answers = {"scores": scores, "classes": scores.argmax(0).astype(np.uint8)}

    def run(self, pooling, batch):
        return [{pooling.task: self._answers[pooling.task]} for _ in batch]


class CrashingPreprocessor:
    def __init__(self, config):
        pass

    def prepare(self, job):
        os._exit(9)


class LeakingPreprocessor(CrashingPreprocessor):
    def prepare(self, job):
        raise RuntimeError(f"could not use {job.request.raster.sources[0].url}")


class Reports:
    """Both halves of a processor that makes several files, none of them called "map"."""

    def __init__(self, config):
        pass

    def prepare(self, job):
        yield Plan(0)

    def fold(self, job, outputs):
        files = {name: job.scratch / name for name in ("vector", "words", "empty", "counts", "log")}
        for name, path in files.items():
            path.write_text("" if name == "empty" else name)
        return Folded(Struct(), files)
