"""The values of `--precision`."""

from dataclasses import dataclass
from typing import Literal

from swath.errors import InvalidInputError, SetupError
from swath_infer.manifest import FLOAT32
from swath_infer.openvino_runtime import has_bfloat16

AUTO = "auto"


@dataclass(frozen=True)
class Recipe:
    int8: Literal["calibrated", "per-token", None]
    float_type: Literal["f32", "bf16"]

    @property
    def runs_here(self) -> bool:
        return self.float_type == "f32" or has_bfloat16()


RECIPES = {
    "int8": Recipe("calibrated", "f32"),
    "int8-bfloat16": Recipe("calibrated", "bf16"),
    "int8-per-token": Recipe("per-token", "f32"),
    "int8-per-token-bfloat16": Recipe("per-token", "bf16"),
    "bfloat16": Recipe(None, "bf16"),
}


def check_precision(precision: str) -> None:
    known = (AUTO, FLOAT32, *RECIPES)
    if precision not in known:
        raise InvalidInputError(f"--precision is {precision!r}; it takes {', '.join(known)}")
    if precision in RECIPES and not RECIPES[precision].runs_here:
        raise SetupError(f"this CPU has no bfloat16, so it cannot measure --precision {precision}")
