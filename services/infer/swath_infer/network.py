"""A TerraTorch model, and its two halves: the encoder up to the selected maps, and the head."""

import copy
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from terratorch.models import EncoderDecoderFactory
from terratorch.models.necks import PermuteDims, ReshapeTokensToImage, SelectIndices
from terratorch.models.utils import center_crop, pad_images
from torch import Tensor, nn
from torch.nn import functional

from swath.errors import InvalidInputError
from swath_infer.building.blueprint import check_model_args
from swath_infer.manifest import Blueprint, Imagery

_REARRANGING_NECKS = (SelectIndices, ReshapeTokensToImage, PermuteDims)


def make_model(blueprint: Blueprint, state: Mapping[str, Tensor]) -> Any:
    """TerraTorch's own float32 model, with every weight taken from `state`."""
    check_model_args(blueprint.model_args)
    try:
        with warnings.catch_warnings(action="ignore"):
            model = EncoderDecoderFactory().build_model(
                blueprint.task, **copy.deepcopy(blueprint.model_args)
            )
    except Exception as error:
        raise InvalidInputError(f"TerraTorch refuses the config's model_args: {error}") from error
    shapes = {name: tuple(value.shape) for name, value in model.state_dict().items()}
    faults = {
        "missing": [name for name in shapes if name not in state],
        "unexpected": [name for name in state if name not in shapes],
        "of another shape": [
            f"{name}: {list(state[name].shape)}, not {list(shape)}"
            for name, shape in shapes.items()
            if name in state and tuple(state[name].shape) != shape
        ],
    }
    if any(faults.values()):
        told = [
            f"{len(names)} {kind} (first {names[0]})" for kind, names in faults.items() if names
        ]
        raise InvalidInputError(
            f"the checkpoint's weights do not fit the config: {'; '.join(told)}"
        )
    model.load_state_dict(state, strict=True)
    return model.eval().requires_grad_(False)


def example_inputs(imagery: Imagery, batch: int = 1) -> dict[str, Tensor]:
    """Seeded noise in the shape of the encoder's inputs."""
    side, dates = imagery.tile_size_px, imagery.date_count
    generator = torch.Generator().manual_seed(0)
    shape = (batch, len(imagery.bands), dates, side, side)
    inputs = {"pixel_values": torch.randn(shape, generator=generator)}
    if imagery.needs_date:
        inputs["temporal_coords"] = torch.tensor([2020.0, 150.0]).repeat(batch, dates, 1)
    if imagery.needs_location:
        inputs["location_coords"] = torch.tensor([40.0, -3.0]).repeat(batch, 1)
    return inputs


@torch.no_grad()
def terratorch_scores(model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    """TerraTorch's own forward pass, as [batch, class, y, x]."""
    coords = {name: value for name, value in inputs.items() if name != "pixel_values"}
    scores: Tensor = model(inputs["pixel_values"], **coords).output
    return scores if scores.ndim == 4 else scores[:, None]


class _Half(nn.Module):
    """Both halves hold the whole model, so that their weights keep TerraTorch's names."""

    def __init__(self, model: Any, tile_size_px: int) -> None:
        super().__init__()
        self.model: Any = model
        self.tile_size_px = tile_size_px
        self.padded_px: int = self.pad(torch.zeros(1, 1, 1, tile_size_px, tile_size_px)).shape[-1]
        # A model without necks has a function there, which turns its tokens into maps.
        necks = list(model.neck) if isinstance(model.neck, nn.Sequential) else [model.neck]
        self.necks = tuple(necks)
        self.split = len(list(itertools.takewhile(_only_rearranges, necks)))
        self.eval()

    def pad(self, pixels: Tensor) -> Tensor:
        padded: Tensor = pixels
        if self.model.patch_size and self.model.padding is not None:
            padded = pad_images(pixels, self.model.patch_size, self.model.padding)
        return padded


def _only_rearranges(neck: object) -> bool:
    return isinstance(neck, _REARRANGING_NECKS) or not isinstance(neck, nn.Module)


class Encoder(_Half):
    def forward(
        self,
        pixel_values: Tensor,
        temporal_coords: Tensor | None = None,
        location_coords: Tensor | None = None,
    ) -> Tensor:
        given = {"temporal_coords": temporal_coords, "location_coords": location_coords}
        coords = {name: value for name, value in given.items() if value is not None}
        maps = self.model.encoder(self.pad(pixel_values), **coords)
        for neck in self.necks[: self.split]:
            maps = neck(maps, image_size=(self.padded_px, self.padded_px))
        if maps[0].ndim != 4 or any(level.shape != maps[0].shape for level in maps):
            raise InvalidInputError(
                "the model's first necks must give maps of one size, as SelectIndices followed by "
                "ReshapeTokensToImage does"
            )
        return torch.stack(list(maps), dim=1)


class Head(_Half):
    def forward(self, features: Tensor) -> Tensor:
        padded = (self.padded_px, self.padded_px)
        maps = list(features.unbind(1))
        if self.split < len(self.necks):
            maps = self.model.neck[self.split :](maps, image_size=padded)
        scores: Tensor = self.model.head(self.model.decoder(maps))
        if self.model.rescale and scores.shape[-2:] != padded:
            scores = functional.interpolate(scores, size=padded, mode="bilinear")
        cropped: Tensor = center_crop(scores, (self.tile_size_px, self.tile_size_px))
        return cropped
