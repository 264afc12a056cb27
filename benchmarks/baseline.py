"""The baseline: TerraTorch's vLLM segmentation plugin, around the eager float32 model.

It is called in a process of its own, with vLLM's imports stood in. So it does vLLM's work and has
none of vLLM's overhead. Without a model, every tile is given the same scores at no cost.
"""

import asyncio
import functools
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import psutil

from benchmarks.usage import peak_bytes

_TRANSFORM = [{"class_path": "albumentations.pytorch.ToTensorV2"}]


class Baseline:
    """Use it in `with`. It stays loaded, so that it can take turns with Swath."""

    def __init__(
        self,
        warm_up: Path,
        *,
        model: Path | None = None,
        indices: Sequence[int] | None = None,
        device: str = "cpu",
    ) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._setup = (model, indices and tuple(indices), device)
        self.rate([warm_up])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.shutdown()

    def rate(self, scenes: Sequence[Path], at_once: int = 1) -> float:
        """Tiles a second."""
        return self._process.submit(_rate, self._setup, scenes, at_once).result()

    def peak_bytes(self) -> int:
        return peak_bytes([psutil.Process(self._process.submit(os.getpid).result())])


def _rate(setup: tuple[Any, ...], scenes: Sequence[Path], at_once: int) -> float:
    map_all = _load(*setup)
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        tiles: int = asyncio.run(map_all(scenes, at_once, out))
        return tiles / (time.perf_counter() - started)


@functools.cache
def _load(folder: Path | None, indices: Sequence[int] | None, device: str) -> Callable[..., Any]:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    warnings.simplefilter("ignore")
    import torch

    from benchmarks.seeded_models import load_terratorch

    plugin = _plugin()
    model = load_terratorch(folder, "flood").to(device) if folder else None
    # Smooth, as a real map is: noise would make the baseline's output slow to compress.
    fixed = torch.nn.functional.interpolate(torch.randn(1, 2, 8, 8), (512, 512), mode="bilinear")

    @torch.inference_mode()
    def answer(prompt: Any) -> Any:
        pixels = prompt["multi_modal_data"]["image"]["pixel_values"]
        scores = fixed
        if model:
            scores = model(pixels.to(device).float().reshape(1, 6, 512, 512)).output.cpu()
        return SimpleNamespace(outputs=SimpleNamespace(data=scores[0]))

    async def map_all(paths: Sequence[Path], at_once: int, out: str) -> int:
        waiting = enumerate(paths)

        async def work() -> int:
            tiles = 0
            for number, path in waiting:
                formats = {"data_format": "path", "out_data_format": "path", "out_path": out}
                request = plugin.parse_data({"data": str(path), "indices": indices, **formats})
                prompts = await plugin.pre_process_async(request, str(number))
                plugin.post_process([answer(prompt) for prompt in prompts], str(number))
                tiles += len(prompts)
            return tiles

        return sum(await asyncio.gather(*(work() for _ in range(at_once))))

    return map_all


def _plugin() -> Any:
    from benchmarks.seeded_models import published_config

    settings = published_config("flood")
    settings["data"]["init_args"]["test_transform"] = _TRANSFORM
    settings["input"] = {"data": {"pixel_values": {}, "location_coords": {}}}

    class StandIn:
        def __init__(self, *args: object) -> None:
            pass

    names = {
        "": [],
        ".config": ["VllmConfig"],
        ".entrypoints.pooling.pooling.protocol": ["IOProcessorRequest", "IOProcessorResponse"],
        ".inputs": ["PromptType"],
        ".outputs": ["PoolingRequestOutput"],
        ".plugins.io_processors.interface": [
            "IOProcessor",
            "IOProcessorInput",
            "IOProcessorOutput",
        ],
        ".renderers": ["BaseRenderer"],
    }
    for module, classes in names.items():
        stand_in: Any = SimpleNamespace(__version__="0.36.0", **dict.fromkeys(classes, StandIn))
        sys.modules[f"vllm{module}"] = stand_in
    from terratorch.vllm.plugins.segmentation.segmentation_io_processor import (
        SegmentationIOProcessor,
    )

    hub = SimpleNamespace(to_dict=lambda: {"pretrained_cfg": settings})
    config = SimpleNamespace(model_config=SimpleNamespace(hf_config=hub))
    return SegmentationIOProcessor(config, StandIn())
