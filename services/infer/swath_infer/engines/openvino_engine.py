"""The embedded CPU engine. It needs neither torch nor TerraTorch."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from swath.config import Config, ModelConfig
from swath.plugins import Engine
from swath.tensors import Array, Tensors
from swath.v1.infer_pb2 import Pooling
from swath_infer.engines.options import EngineOptions, read_options
from swath_infer.manifest import FLOAT32, WEIGHTS, Variant, digest, read_manifest
from swath_infer.model_inputs import Tile, best_classes, given_features, not_finite
from swath_infer.openvino_runtime import Graphs, has_bfloat16
from swath_infer.probe import passes_probe
from swath_infer.raster_prompts import check_task
from swath_infer.sources import built_folder

logger = logging.getLogger(__name__)

_THREADS_A_STREAM = 4
# A compiled model is a second copy of the weights, which only a small model's start-up repays.
_MAX_CACHED_BYTES = 128 * 2**20


class OpenVinoOptions(EngineOptions):
    streams: PositiveInt | None = None
    """How many tiles are worked on at once, sharing the threads."""
    precision: Literal["built", "float32"] = "built"


class OpenVinoEngine(Engine):
    # One tile's matrices are large enough to fill a CPU, so a batch would only add waiting.
    max_batch = 1

    def __init__(self, name: str, model: ModelConfig, config: Config) -> None:
        options = read_options(OpenVinoOptions, name, model)
        self._threads = options.threads
        self.streams = min(options.streams or -(-self._threads // _THREADS_A_STREAM), self._threads)
        folder = built_folder(model.source or name, config)
        manifest = read_manifest(folder)
        self._imagery = manifest.blueprint.imagery
        small = manifest.file_bytes[WEIGHTS] <= _MAX_CACHED_BYTES
        key = digest(manifest.fingerprint, str(folder.resolve()))
        self._cache = config.cache_dir / "compiled" / key if small else None
        wanted = manifest.variant if options.precision == "built" else Variant()
        self._graphs, precision = self._start(name, folder, wanted)
        self.info = manifest.describe(name, "openvino", precision, self.streams)

    def _start(self, name: str, folder: Path, variant: Variant) -> tuple[Graphs, str]:
        if variant.float_type == "bf16" and not has_bfloat16():
            problem = "has no bfloat16"
        else:
            graphs = Graphs(
                folder, variant, threads=self._threads, streams=self.streams, cache=self._cache
            )
            if variant.precision == FLOAT32 or passes_probe(folder, variant, graphs):
                return graphs, variant.precision
            del graphs
            problem = "gives other scores for its probe tile"
        logger.warning(
            "model %r is served in float32, not %s, because this CPU %s; "
            "build it on this kind of CPU to find a faster precision",
            *(name, variant.precision, problem),
        )
        return self._start(name, folder, Variant())

    def run(self, pooling: Pooling, batch: Sequence[Tensors]) -> Sequence[Tensors]:
        check_task(self.info, pooling)
        return [{pooling.task: self._answer(pooling, prompt)} for prompt in batch]

    def _answer(self, pooling: Pooling, prompt: Tensors) -> Array:
        features = given_features(self.info, pooling, prompt)
        if features is None:
            inputs = Tile.of(prompt, self._imagery, normalized=pooling.normalized).graph_inputs()
        else:
            inputs = {"features": features[None]}
        if pooling.task in ("features", "embedding"):
            features = self._graphs.features(inputs) if features is None else features
            return features if pooling.task == "features" else features[-1]
        scores = self._graphs.scores(inputs)
        if not np.isfinite(scores).all():
            raise not_finite(self.info)
        return scores if pooling.task == "scores" else best_classes(scores)

    def close(self) -> None:
        self.__dict__.pop("_graphs", None)
