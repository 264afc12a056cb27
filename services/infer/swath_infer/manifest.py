"""The built model: a folder that every later release must still open.

Format 1 holds:

    swath-model.json       the `Manifest`
    weights.safetensors    the TerraTorch model's state, in the checkpoint's own float type
    encoder.onnx           normalised pixel_values [1, band, date, y, x], with temporal_coords
                           [1, date, 2] and location_coords [1, 2] if needed, to features
    head.onnx              features [1, level, channel, y, x] to scores [1, class, y, x]
    {encoder,head}.xml     with their .bin files: the same graphs in int8, as OpenVINO IR
    probe.npz              one tile's inputs and float32 scores, if there is a variant

The ONNX graphs are float32, and read their weights out of the safetensors file. A field may be
added with a default; anything else needs a new format number.
"""

import hashlib
import json
from pathlib import Path
from typing import Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    FiniteFloat,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from swath.config import describe_invalid
from swath.errors import InvalidInputError, SetupError
from swath.v1.model_pb2 import ModelInfo, RasterModel
from swath_infer.raster_prompts import input_specs

FORMAT = 1
MANIFEST = "swath-model.json"
WEIGHTS = "weights.safetensors"
PROBE = "probe.npz"
PARTS = ("encoder", "head")
FILES = {MANIFEST, WEIGHTS, PROBE} | {
    f"{part}.{suffix}" for part in PARTS for suffix in ("onnx", "xml", "bin")
}
FLOAT32 = "float32"

Task = Literal["segmentation", "regression"]
Units = Literal["reflectance", "reflectance-x10000"]
UNITS_PER_REFLECTANCE: dict[Units, float] = {"reflectance": 1.0, "reflectance-x10000": 10000.0}


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Imagery(Record):
    """What a model was trained to be shown."""

    bands: tuple[str, ...]
    date_count: PositiveInt = 1
    tile_size_px: PositiveInt
    units: Units
    means: tuple[FiniteFloat, ...]
    """For each band, in `units`; as are the standard deviations."""
    stds: tuple[PositiveFloat, ...]
    pixel_size_m: float = 0
    product_level: str = ""
    needs_location: bool = False
    needs_date: bool = False
    first_day_of_year: Literal[0, 1] = 0

    @model_validator(mode="after")
    def _one_statistic_a_band(self) -> Self:
        if not len(self.bands) == len(self.means) == len(self.stds):
            raise ValueError(
                f"{len(self.bands)} bands, {len(self.means)} means and {len(self.stds)} stds"
            )
        return self


class Blueprint(Record):
    """All that is known of a model before its weights are read."""

    task: Task
    model_args: dict[str, JsonValue]
    """For TerraTorch's EncoderDecoderFactory."""
    imagery: Imagery
    outputs: tuple[str, ...]
    """The names of the classes, or of a regression model's variables."""
    notice: str = ""

    def raster_model(self) -> RasterModel:
        names = "classes" if self.task == "segmentation" else "variables"
        fields = self.imagery.model_dump(exclude={"means", "stds"})
        fields[names] = self.outputs
        return RasterModel(**fields)


class Variant(Record):
    """One way to run the graphs."""

    precision: str = FLOAT32
    graphs: Literal["onnx", "xml"] = "onnx"
    float_type: Literal["f32", "bf16"] = "f32"
    """The arithmetic of whatever is not int8."""
    needs_vnni: bool = False
    """Its int8 weights use their whole range, in which the sums of older CPUs saturate."""
    probe_error: float = 0
    """How far from float32 its scores for the probe were, on the CPU that built it."""


class Trial(Record):
    """One variant, measured against the float32 TerraTorch model."""

    precision: str
    calibration_tiles: int
    gate_tiles: int
    seconds_per_tile: float
    score_error: float | None
    """The root mean square error of the scores, as a share of their spread; None if not finite."""
    agreement: float | None = None
    """The share of valid pixels with the same class."""
    class_iou: dict[str, float] = {}
    """For each class that covers 1% or more."""
    verdict: Literal["passed", "failed", "not applied"]


class Accuracy(Record):
    """The record of the accuracy gate."""

    float32_error: float
    """The largest difference between the float32 graphs' scores and TerraTorch's, on one tile."""
    trials: tuple[Trial, ...] = ()
    decision: str


class Manifest(Record):
    format: int = FORMAT
    source: str
    blueprint: Blueprint
    feature_shape: tuple[int, int, int, int]
    patch_size_px: PositiveInt
    fingerprint: str
    encoder_fingerprint: str
    variant: Variant = Variant()
    accuracy: Accuracy
    file_bytes: dict[str, int]

    def describe(self, name: str, engine: str, precision: str, parallel_prompts: int) -> ModelInfo:
        raster = self.blueprint.raster_model()
        raster.patch_size_px = self.patch_size_px
        tasks = ["classes"] if raster.classes else []
        tasks += ["scores", "features"]
        # A tile that TerraTorch has to pad has patches that do not line up with its pixels.
        if self.feature_shape[-1] * self.patch_size_px == raster.tile_size_px:
            tasks.append("embedding")
        return ModelInfo(
            name=name,
            fingerprint=digest(self.fingerprint, precision),
            engine=engine,
            precision=precision,
            default_processor=self.blueprint.task,
            tasks=tasks,
            inputs=input_specs(raster, self.feature_shape),
            parallel_prompts=parallel_prompts,
            notice=self._notice(precision),
            raster=raster,
            max_items={"raster": 1},
            encoder_fingerprint=self.encoder_fingerprint,
        )

    def _notice(self, precision: str) -> str:
        notices = [self.blueprint.notice]
        for trial in self.accuracy.trials:
            if trial.precision == precision == self.variant.precision and trial.verdict != "passed":
                outcome = "failed" if trial.verdict == "failed" else "has not been through"
                notices.append(f"This {precision} build {outcome} the accuracy gate.")
        return " ".join(filter(None, notices))


def digest(*values: object) -> str:
    """A short hash of values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def is_built(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_manifest(folder: Path) -> Manifest:
    """The manifest of a built model whose files are all there."""
    damaged = f"the built model {str(folder)!r} is damaged, so build or copy it again"
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        if fields["format"] > FORMAT:
            raise SetupError(
                f"the built model {str(folder)!r} has format {fields['format']}, and this release "
                f"reads up to {FORMAT}; upgrade Swath, or build the model again"
            )
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        raise InvalidInputError(f"{damaged}: {describe_invalid(error, Manifest)}") from None
    except (OSError, ValueError, LookupError, TypeError):
        raise InvalidInputError(f"{damaged}: {MANIFEST} cannot be read") from None
    for name, expected in manifest.file_bytes.items():
        found = (folder / name).stat().st_size if (folder / name).is_file() else 0
        if found != expected:
            raise InvalidInputError(f"{damaged}: {name} has {found} bytes, not {expected}")
    return manifest
