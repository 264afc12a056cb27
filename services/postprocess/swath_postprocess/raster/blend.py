"""Fades overlapping tiles into each other, and chooses classes."""

from pathlib import Path

import numpy as np
import numpy.typing as npt

from swath.tensors import Array
from swath_postprocess.raster.shelf import Shelf
from swath_postprocess.raster.tiles import Layout, Tile


class Blender:
    """Blends a tile with the one to its left, then with the row above, keeping only their edges.

    The result is the mean of all tiles over a pixel, weighted by a raised-cosine window.
    """

    def __init__(self, layout: Layout, scratch: Path, *, logits: bool) -> None:
        self._layout, self._logits = layout, logits
        phase = (np.arange(layout.overlap) + 0.5) / max(layout.overlap, 1)
        self._rise = (np.sin(phase * np.pi / 2) ** 2).astype(np.float32)
        self._left: Array | None = None
        self._above = Shelf(scratch)

    def skip(self, tile: Tile) -> None:
        """Pass over a tile that is all hidden, as are therefore the pixels that it shares."""
        self._left = None
        self._above.take(tile.column)

    def blend(self, tile: Tile, scores: Array) -> Array:
        """The final scores of the tile's settled part, from its own [channel, y, x]."""
        overlap, rise = self._layout.overlap, self._rise
        rows, columns = self._layout.settled(tile)
        left, above = self._left, self._above.take(tile.column)
        self._left = scores[:, : tile.height, columns.stop : tile.width]
        self._left = self._left if self._left.size else None
        scores = scores[:, : tile.height, columns]
        if left is not None or above is not None:
            scores = scores.copy()
        if left is not None:
            scores[:, :, :overlap] = self._fade(left, scores[:, :, :overlap], rise)
        if above is not None:
            scores[:, :overlap] = self._fade(above, scores[:, :overlap], rise[:, None])
        if rows.stop < tile.height:
            self._above.put(tile.column, scores[:, rows.stop :].copy())
        return scores[:, rows]

    def _fade(self, old: Array, new: Array, rise: Array) -> Array:
        if self._logits:
            # With its best score at exactly 0, a class that both tiles chose cannot be rounded
            # into a tie. The shift changes no probability.
            old, new = old - old.max(axis=0), new - new.max(axis=0)
        faded: Array = old * rise[::-1] + new * rise
        return faded


def best_class(scores: Array, dtype: npt.DTypeLike) -> Array:
    """`scores.argmax(axis=0)`, which numpy is several times slower at along the first axis."""
    ids = np.zeros(scores.shape[1:], dtype)
    best = scores[0]
    for index in range(1, len(scores)):
        np.maximum(ids, (scores[index] > best) * ids.dtype.type(index), out=ids)
        if index < len(scores) - 1:
            best = np.maximum(best, scores[index])
    return ids


def softmax(scores: Array) -> Array:
    probabilities: Array = np.exp(scores - scores.max(axis=0))
    probabilities /= probabilities.sum(axis=0)
    return probabilities
