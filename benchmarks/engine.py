"""The CPU engine alone on the full-size flood architecture, against eager float32 TerraTorch.

    TEST_IMAGERY=FOLDER python -m benchmarks.engine [--models FOLDER] [PRECISION...]

The weights are seeded, so the accuracy gate says nothing about these builds. Each takes its turn
in every round, and the medians are printed. "head" is a run from stored features.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.scenes import chips_folder
from benchmarks.seeded_models import MODELS, full_size, load_terratorch
from benchmarks.tiles import terratorch_scores, tile_prompt
from swath.config import Config, ModelConfig
from swath.v1.infer_pb2 import Pooling
from swath_infer.engines.openvino_engine import OpenVinoEngine

_ROUNDS = 5
_BASELINE = "TerraTorch"


def median_seconds(work: dict[str, Callable[[], object]]) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(1 + _ROUNDS):
        for name, run in work.items():
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=["float32", "int8", "int8-per-token"])
    parser.add_argument("--models", type=Path, default=MODELS, help="where builds are kept")
    args = parser.parse_args()
    prompt = tile_prompt()
    work: dict[str, Callable[[], object]] = {}
    for precision in args.precisions:
        built = full_size(args.models, "flood", precision, chips_folder())
        engine = OpenVinoEngine(str(built), ModelConfig(options={"streams": 1}), Config())
        if engine.info.precision != precision:
            raise SystemExit(f"{built} is served in {engine.info.precision} here; delete it")
        pooling = Pooling(task="classes")
        pooling.parameters.update({"encoder_fingerprint": engine.info.encoder_fingerprint})
        features = engine.run(Pooling(task="features"), [prompt])
        work[precision] = functools.partial(engine.run, pooling, [prompt])
        work[f"{precision} head"] = functools.partial(engine.run, pooling, features)
    model = load_terratorch(args.models / "flood", "flood")
    work[_BASELINE] = lambda: terratorch_scores(model, "flood", prompt["pixel_values"])

    seconds = median_seconds(work)
    print(f"{_BASELINE:<24} {seconds[_BASELINE]:.2f} s a tile")
    for precision in args.precisions:
        full, head = seconds[precision], seconds[f"{precision} head"]
        print(
            f"{precision:<24} {full:.2f} s a tile, {seconds[_BASELINE] / full:.2f} times as fast; "
            f"its head alone takes {head / full:.0%} of that"
        )


if __name__ == "__main__":
    main()
