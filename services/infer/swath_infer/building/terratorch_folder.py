"""The files of a TerraTorch folder: its config and its checkpoint."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from swath.errors import InvalidInputError, NotFoundError

if TYPE_CHECKING:
    from torch import Tensor

CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
_MAX_CONFIG_BYTES = 2**20
PYRAMID_NECK = "LearnedInterpolateToPyramidal"


def section(settings: Any, *keys: str) -> dict[str, Any]:
    """The mapping under `keys`; empty if there is none."""
    for key in keys:
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else {}


def read_config(path: Path) -> dict[str, Any]:
    """The config that `path` is or holds. config.json fills in the sections that a YAML lacks."""
    folder = path if path.is_dir() else path.parent
    candidates = (
        sorted([*folder.glob("*.yaml"), *folder.glob("*.yml")]) if path.is_dir() else [path]
    )
    parsed = {file.name: _parse(file) for file in candidates}
    found = {name: settings for name, settings in parsed.items() if section(settings, "model")}
    if len(found) > 1:
        raise InvalidInputError(
            f"{str(path)!r} holds several configs ({', '.join(found)}); give the path of one"
        )
    hub_config = _parse(folder / "config.json") if (folder / "config.json").is_file() else {}
    settings = hub_config | next(iter(found.values()), {})
    if not section(settings, "model", "init_args", "model_args"):
        raise InvalidInputError(
            f"{str(path)!r} is not a model: it has no swath-model.json, and no YAML or config.json "
            "with TerraTorch's model.init_args.model_args"
        )
    return settings


def _parse(file: Path) -> dict[str, Any]:
    if file.suffix not in CONFIG_SUFFIXES:
        raise InvalidInputError(f"{str(file)!r} is not a config; give the folder that holds it")
    try:
        if file.stat().st_size > _MAX_CONFIG_BYTES:
            return {}
        text = file.read_bytes()
        settings = json.loads(text) if file.suffix == ".json" else yaml.safe_load(text)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InvalidInputError(f"{str(file)!r} cannot be read: {error}") from None
    return section(settings) | section(settings, "pretrained_cfg")


def pick_checkpoint(names: Iterable[str], where: str, chosen: str = "") -> str:
    """The one checkpoint among a folder's file names."""
    found = sorted(name for name in names if name.endswith(CHECKPOINT_SUFFIXES))
    if chosen in found or (len(found) == 1 and not chosen):
        return chosen or found[0]
    if not found:
        raise NotFoundError(f"{where!r} holds no checkpoint ({', '.join(CHECKPOINT_SUFFIXES)})")
    raise InvalidInputError(
        f"{where!r} holds the checkpoints {', '.join(found)}; "
        "name one with `swath model build --checkpoint`"
    )


def read_checkpoint(path: Path, model_args: dict[str, Any]) -> dict[str, "Tensor"]:
    """The model's state, under the names that its config gives it. No pickled code is run."""
    import safetensors.torch
    import torch

    try:
        if path.suffix == ".safetensors":
            stored = safetensors.torch.load_file(path)
        else:
            stored = torch.load(path, map_location="cpu", weights_only=True)
        stored = section(stored, "state_dict") or dict(stored)
    except Exception as error:
        pickled = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it holds a pickled {pickled[1]}" if pickled else "it is damaged or incomplete"
        raise InvalidInputError(
            f"the checkpoint {path.name!r} cannot be loaded: {cause}; "
            "it must hold only tensors, such as {'state_dict': task.state_dict()}"
        ) from error
    if any(str(name).startswith("model.") for name in stored):  # The rest is losses and metrics.
        stored = {k.removeprefix("model."): v for k, v in stored.items() if k.startswith("model.")}

    necks = [neck.get("name") for neck in model_args.get("necks") or ()]
    state = {}
    for name, value in stored.items():
        if not isinstance(value, torch.Tensor) or not torch.isfinite(value).all():
            raise InvalidInputError(f"{name} in {path.name!r} is not a tensor of finite numbers")
        name = name.replace("._timm_module.", ".")
        if PYRAMID_NECK in necks:
            name = re.sub(r"^decoder(?=\.fpn\d\.)", f"neck.{necks.index(PYRAMID_NECK)}", name)
        if not name.startswith("aux_heads."):  # They only steer training.
            state[name] = value
    return state
