"""Pooled water IoU on the four held-out chips, through the pipeline, beside water-index.

    python -m training.evaluate_flood_tiny CHIPS MODEL...

For a fair figure, MODEL is a folder that train_flood_tiny.py wrote with --hold-out. Pixels without
a label are left out; labelled water that a map leaves as nodata counts as missed.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import rasterio

import swath

HELD_OUT = ("Spain_7370579", "Bolivia_290290", "Bolivia_312675", "Bolivia_314919")
UNLABELLED = -1
WATER = 1


def water_overlap(pipeline: swath.Pipeline, chips: Path, name: str) -> tuple[int, int]:
    """How many labelled pixels are water in both the map and the label, and in either."""
    with tempfile.TemporaryDirectory() as folder:
        pipeline.run(chips / f"{name}_S2Hand.tif", Path(folder, "map.tif"))
        with rasterio.open(Path(folder, "map.tif")) as result:
            classes = result.read(1)
    with rasterio.open(chips / f"{name}_LabelHand.tif") as truth:
        label = truth.read(1)
    mapped, water = (classes == WATER) & (label != UNLABELLED), label == WATER
    return int((mapped & water).sum()), int((mapped | water).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chips", type=Path)
    parser.add_argument("models", nargs="+")
    args = parser.parse_args()
    for model in ("water-index", *args.models):
        with swath.Pipeline(model=model) as pipeline:
            both, either = np.array([water_overlap(pipeline, args.chips, n) for n in HELD_OUT]).T
        each = ", ".join(f"{n} {iou:.3f}" for n, iou in zip(HELD_OUT, both / either, strict=True))
        print(f"{model}: pooled water IoU {both.sum() / either.sum():.3f} ({each})")


if __name__ == "__main__":
    main()
