"""Which pixels cloud, shadow or snow hides."""

import numpy as np

from swath.tensors import Array, Mask

# Defective, shadow, medium and high cloud probability, cirrus and snow. With 1 and 255 among them,
# a yes-or-no mask that is merely named after SCL hides what it should.
_HIDING_SCL_CLASSES = np.isin(np.arange(256), (1, 3, 8, 9, 10, 11, 255))
_HIDING_BITS = {
    "Fmask": 0b0001_1011,  # Cirrus, cloud, shadow and snow.
    "QA_PIXEL": 0b0011_1100,  # Cirrus, cloud, shadow and snow.
}
_FMASK_FILL = 255


def hidden(values: Array, layer: str, nodata: float | None) -> Mask:
    """By a quality layer's own code; in any other mask, whatever is not 0 hides."""
    if values.dtype.kind == "f":
        values = np.where(np.abs(values) < 2**31, values, 0)
    if layer == "SCL":
        hides = _HIDING_SCL_CLASSES.take(values.astype(np.intp), mode="clip")
    elif layer in _HIDING_BITS:
        hides = values.astype(np.int32) & _HIDING_BITS[layer] != 0
        nodata = _FMASK_FILL if layer == "Fmask" else nodata
    else:
        hides = values != 0
    result: Mask = hides & (values != nodata) if nodata else hides
    return result
