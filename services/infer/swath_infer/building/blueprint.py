"""What a TerraTorch config says about its model. What it leaves open is an error, never a guess."""

import importlib
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ValidationError

from swath.config import describe_invalid
from swath.errors import InvalidInputError
from swath_infer.building.terratorch_folder import PYRAMID_NECK, section
from swath_infer.manifest import Blueprint, Imagery, Task, Units

BAND_NAMES = (
    *("COASTAL_AEROSOL", "BLUE", "GREEN", "RED", "RED_EDGE_1", "RED_EDGE_2", "RED_EDGE_3"),
    *("NIR_BROAD", "NIR_NARROW", "WATER_VAPOR", "CIRRUS", "SWIR_1", "SWIR_2"),
    *("THERMAL_INFRARED_1", "THERMAL_INFRARED_2"),
)
_TASKS: dict[str, Task] = {
    "SemanticSegmentationTask": "segmentation",
    "PixelwiseRegressionTask": "regression",
}
_ACTIVATIONS = (
    "ELU",
    "GELU",
    "Identity",
    "LeakyReLU",
    "ReLU",
    "Sigmoid",
    "SiLU",
    "Softplus",
    "Tanh",
)
_TILE_SIZES_PX = range(32, 2049)


@dataclass(frozen=True)
class Choices:
    """The options of `swath model build` that settle what a config leaves open."""

    bands: tuple[str, ...] = ()
    tile_size_px: int | None = None
    units: Units | None = None
    classes: tuple[str, ...] = ()
    checkpoint: str = ""


@dataclass(frozen=True)
class _Dataset:
    """A training set whose facts are in TerraTorch's code or its paper, not in a config."""

    module: str = ""
    tile_size_px: int | None = None
    pixel_size_m: float = 0
    product_level: str = ""
    first_day_of_year: Literal[0, 1] = 0
    classes: tuple[str, ...] = ()


_BURN_SCARS = _Dataset("fire_scars", 512, 30, "HLS", 1, ("not burned", "burn scar"))
_DATAMODULES = {
    "Sen1Floods11NonGeoDataModule": _Dataset("sen1floods11", 512, 10, "L1C", 0, ("dry", "water")),
    "FireScarsNonGeoDataModule": _BURN_SCARS,
    "MultiTemporalCropClassificationDataModule": _Dataset(
        "multi_temporal_crop_classification", 224, 30, "HLS", 0
    ),
}
# The published config reads its set through a generic datamodule, which does not name it.
_CHECKPOINTS = {"Prithvi_EO_V2_300M_BurnScars.pt": _BURN_SCARS}
_NOTICES = {
    "flood-tiny.pt": "flood-tiny is a demonstration model, trained on 14 Sentinel-2 chips, 12 of "
    "them from Bolivia. Do not base decisions on its maps."
}


def read_blueprint(settings: dict[str, Any], checkpoint_name: str, choices: Choices) -> Blueprint:
    task_name = _terratorch_class(settings, "model")
    if task_name not in _TASKS:
        raise InvalidInputError(
            f"the config's task is {task_name!r}; Swath runs {' and '.join(_TASKS)}"
        )
    dataset = _DATAMODULES.get(_terratorch_class(settings, "data"))
    dataset = dataset or _CHECKPOINTS.get(checkpoint_name, _Dataset())
    try:
        model_args = _model_args(section(settings, "model", "init_args"))
        return Blueprint(
            task=_TASKS[task_name],
            model_args=model_args,
            outputs=_outputs(settings, _TASKS[task_name], model_args, dataset, choices),
            imagery=_imagery(settings, model_args, dataset, choices),
            notice=_NOTICES.get(checkpoint_name, ""),
        )
    except ValidationError as error:
        raise InvalidInputError(
            f"the config is wrong: {describe_invalid(error, Blueprint)}"
        ) from None
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise InvalidInputError(f"the config has a value of the wrong kind: {error}") from error


def _terratorch_class(settings: dict[str, Any], key: str) -> str:
    """The class's own name. It is looked up in a table, and never imported."""
    path = str(section(settings, key).get("class_path", ""))
    if "." in path and not path.startswith("terratorch."):
        raise InvalidInputError(f"the config's {key}.class_path {path!r} is outside TerraTorch")
    return path.rpartition(".")[2]


def _model_args(task_args: dict[str, Any]) -> dict[str, Any]:
    """The arguments in a form that every supported TerraTorch takes."""
    if task_args.get("model_factory") != "EncoderDecoderFactory":
        factory = task_args.get("model_factory")
        raise InvalidInputError(f"model_factory is {factory!r}; Swath runs EncoderDecoderFactory")
    args = dict(task_args["model_args"])
    for part in ("backbone", "decoder", "head"):
        args |= {f"{part}_{k}": v for k, v in (args.pop(f"{part}_kwargs", None) or {}).items()}
    args.pop("backbone_ckpt_path", None)
    args["backbone_pretrained"] = False
    # Later releases of TerraTorch have these layers only as a neck.
    if args.pop("decoder_scale_modules", False):
        args["necks"] = [*(args.get("necks") or ()), {"name": PYRAMID_NECK}]
    check_model_args(args)
    return args


def check_model_args(args: dict[str, Any]) -> None:
    """Refuse whatever would make TerraTorch download a model or import other code."""
    if not re.fullmatch(r"(terratorch_)?prithvi_eo_\w+", str(args.get("backbone"))):
        raise InvalidInputError(
            f"the backbone is {args.get('backbone')!r}; Swath runs prithvi_eo_*"
        )
    if args.get("backbone_pretrained") or "backbone_kwargs" in args:
        raise InvalidInputError("model_args must not ask for pretrained weights")
    allowed = {f"torch.nn.{name}" for name in _ACTIVATIONS}
    for text in _strings(args):
        if "." in text and text not in allowed:
            raise InvalidInputError(f"model_args names {text!r}, which is outside TerraTorch")


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _outputs(
    settings: dict[str, Any],
    task: Task,
    model_args: dict[str, Any],
    dataset: _Dataset,
    choices: Choices,
) -> tuple[str, ...]:
    task_args = section(settings, "model", "init_args")
    if task == "segmentation":
        count = model_args.get("num_classes")
        if not isinstance(count, int) or not 2 <= count <= 65535:
            raise InvalidInputError(f"model_args.num_classes is {count!r}; it must be 2 to 65535")
        known = dataset.classes if len(dataset.classes) == count else ()
        names = task_args.get("class_names") or known or [f"class {n}" for n in range(count)]
    else:
        count = model_args.get("num_outputs") or model_args.get("head_num_outputs") or 1
        numbered = [f"value {n + 1}" for n in range(count)] if count > 1 else ["value"]
        names = task_args.get("var_names") or numbered
    names = tuple(map(str, choices.classes or names))
    if len(names) != count or len(set(names)) != count:
        raise InvalidInputError(
            f"the model has {count} outputs, but {len(set(names))} different names for them; "
            "give one for each with --classes"
        )
    return names


def _imagery(
    settings: dict[str, Any], model_args: dict[str, Any], dataset: _Dataset, choices: Choices
) -> Imagery:
    data = section(settings, "data", "init_args") | section(settings, "data", "dict_kwargs")
    if "Normalize" in str([data.get(f"{split}_transform") for split in ("val", "test", "predict")]):
        raise InvalidInputError("the config normalises in a transform; give means and stds instead")
    bands = _bands(data, model_args, choices)
    tile_size_px = _tile_size(settings, dataset, choices)
    means, stds = _statistics(data, dataset, bands)
    temporal = model_args.get("backbone_use_temporal")
    dates = model_args.get("backbone_temporal_n_timestamps") if temporal else 1
    if not dates:
        raise InvalidInputError("backbone_use_temporal needs backbone_temporal_n_timestamps")
    default_coords = ["time", "location"] if model_args["backbone"].endswith("_tl") else []
    coords = model_args.get("backbone_coords_encoding", default_coords) or []
    coords = coords if data.get("use_metadata") else []
    if "time" in coords and not dataset.module:
        raise InvalidInputError(
            "the model was trained with dates, and how its datamodule counts days is unknown; "
            f"Swath knows {', '.join(_DATAMODULES)}"
        )
    return Imagery(
        bands=bands,
        date_count=dates if temporal else model_args.get("backbone_num_frames", 1),
        tile_size_px=tile_size_px,
        units=choices.units or _units(means),
        means=means,
        stds=stds,
        pixel_size_m=dataset.pixel_size_m,
        product_level=dataset.product_level,
        needs_location="location" in coords,
        needs_date="time" in coords,
        first_day_of_year=dataset.first_day_of_year,
    )


def _bands(data: dict[str, Any], model_args: dict[str, Any], choices: Choices) -> tuple[str, ...]:
    """The datamodule's order comes first, since that is what the model was fed."""
    declared = model_args.get("backbone_bands")
    fed = data.get("output_bands") or data.get("bands") or data.get("dataset_bands")
    named = [bands for bands in (fed, declared) if bands and all(b in BAND_NAMES for b in bands)]
    bands = tuple(name.upper() for name in choices.bands) or tuple(named[0] if named else ())
    if not bands or not set(bands) <= set(BAND_NAMES):
        problem = f"the bands {', '.join(bands)} are not all known" if bands else ""
        raise InvalidInputError(
            f"{problem or 'the config does not name its bands'}; give them in the model's order "
            f"with --bands, out of {', '.join(BAND_NAMES)}"
        )
    count = len(declared) if declared else 6
    if len(bands) != count:
        raise InvalidInputError(
            f"the model takes {count} bands, but {len(bands)} are named; give --bands"
        )
    return bands


def _tile_size(settings: dict[str, Any], dataset: _Dataset, choices: Choices) -> int:
    shape = section(settings, "input", "data", "pixel_values").get("shape") or [None]
    tiling = section(settings, "model", "init_args", "tiled_inference_parameters")
    stated = (shape[-1], tiling.get("h_crop"), tiling.get("crop"), dataset.tile_size_px)
    size = next((size for size in (choices.tile_size_px, *stated) if size is not None), None)
    if size is None:
        raise InvalidInputError(
            "the config does not say what tile size the model was trained on; "
            "give it with `swath model build --tile-size`"
        )
    if size not in _TILE_SIZES_PX:
        raise InvalidInputError(f"the tile size is {size!r}; --tile-size takes 32 to 2048 px")
    return int(size)


def _statistics(
    data: dict[str, Any], dataset: _Dataset, bands: tuple[str, ...]
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    means, stds = data.get("means"), data.get("stds")
    if isinstance(means, list) and isinstance(stds, list):
        return tuple(map(float, means)), tuple(map(float, stds))
    if means is not None or not dataset.module:
        raise InvalidInputError(
            "the config does not say how pixels were normalised; "
            "list one mean and std for each band under data.init_args.means and .stds"
        )
    module = importlib.import_module(f"terratorch.datamodules.{dataset.module}")
    return tuple(module.MEANS[band] for band in bands), tuple(module.STDS[band] for band in bands)


def _units(means: tuple[float, ...]) -> Units:
    typical = statistics.median(means)
    if 0.01 <= typical <= 0.45:
        return "reflectance"
    # 8-bit imagery has means of up to 255.
    if 256 <= typical <= 6000:
        return "reflectance-x10000"
    raise InvalidInputError(
        f"the config's means are near {typical:g}, which does not tell the model's units; "
        "give `swath model build --units reflectance` or `--units reflectance-x10000`"
    )
