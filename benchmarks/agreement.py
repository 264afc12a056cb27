"""Do the full-size architectures give TerraTorch's scores in float32?

    [TEST_IMAGERY=FOLDER] python -m benchmarks.agreement [--models FOLDER]

The weights are seeded. It exits with 1 if a score is off by more than 1e-4 of the largest.
"""

import argparse
from pathlib import Path

import numpy as np

import swath
from benchmarks.seeded_models import FILES, MODELS, full_size, load_terratorch
from benchmarks.tiles import terratorch_scores, tile_prompt

_TOLERANCE = 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=MODELS, help="where builds are kept")
    root = parser.parse_args().models
    prompt = tile_prompt()
    errors = []
    for name in FILES:
        with swath.Pipeline(model=full_size(root, name, "float32")) as pipeline:
            scores = pipeline.pool(prompt)["scores"]
        expected = terratorch_scores(
            load_terratorch(root / name, name), name, prompt["pixel_values"]
        )
        error, largest = np.abs(scores - expected).max(), np.abs(expected).max()
        same = (scores.argmax(axis=0) == expected.argmax(axis=0)).mean()
        print(
            f"{name}: scores reach {largest:.3g} and differ by {error:.2g}; {same:.4%} same class"
        )
        errors.append(error / largest)
    raise SystemExit(not all(error <= _TOLERANCE for error in errors))


if __name__ == "__main__":
    main()
