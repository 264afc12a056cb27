"""Chips in a .npy file in, each class's share of each chip out."""

import numpy as np
from google.protobuf.struct_pb2 import Struct

from swath.errors import InvalidInputError
from swath.plugins import Folded, Plan, Prompt
from swath.v1.infer_pb2 import Pooling


class ReadChips:
    def __init__(self, config):
        pass

    def prepare(self, job):
        name = dict(job.request.custom).get("path")
        if not isinstance(name, str):
            raise InvalidInputError('send {"path": "chips.npy"}')
        try:
            chips = np.lib.format.open_memmap(job.access.path(name), mode="r")
        except (OSError, ValueError):
            raise InvalidInputError(f"{name!r} is not a .npy file that can be read") from None
        bands, side = len(job.model.raster.bands), job.model.raster.tile_size_px
        if chips.ndim != 4 or chips.shape[1] != bands or max(chips.shape[2:]) > side:
            raise InvalidInputError(
                f"{name!r} is {chips.shape}; it must be (chip, {bands}, y, x), up to {side} px"
            )
        height, width = chips.shape[2:]
        details = Struct()
        details.update({"height": height, "width": width})
        yield Plan(len(chips), details)
        for chip in chips:
            reflectance = chip.astype(np.float32) * job.options.get("scale", 1)
            tile = np.pad(reflectance, [(0, 0), (0, side - height), (0, side - width)], "reflect")
            yield Prompt({"pixel_values": tile}, Pooling(task="classes"))


class CountClasses:
    def __init__(self, config):
        pass

    def fold(self, job, outputs):
        height, width = int(job.details["height"]), int(job.details["width"])
        result = Struct()
        shares = result.get_or_create_list("shares")
        for output in outputs:
            classes = output.tensors["classes"][:height, :width]
            names = job.model.raster.classes
            shares.append({name: float((classes == i).mean()) for i, name in enumerate(names)})
        return Folded(result)
