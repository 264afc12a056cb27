"""Loading a transformers model with no code but the library's own."""

import pickle
from pathlib import Path
from typing import Any

import torch
import transformers

from swath.errors import SetupError

# These count positions from one past their padding token's id.
PADDED_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")
# For a model that states no limit, or one whose attention would not fit in memory.
_MOST_TOKENS = 8192


def load_config(folder: Path) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError as error:
        raise SetupError(
            f"transformers {transformers.__version__} does not know the architecture in "
            f"{folder / 'config.json'}, and a model's own code is never run"
        ) from error
    if getattr(config, "quantization_config", None):
        raise SetupError(f"the model in {folder} is quantized; use its unquantized weights")
    # A config may name an attention kernel on the Hub, which is code.
    config._attn_implementation = None
    return config


def load_model(auto_class: Any, folder: Path, config: Any, device: str) -> Any:
    """The model in float32. No weight that it uses is left at its random start."""
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        model, report = auto_class.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            use_kernels=False,  # On by default, and it downloads code.
            weights_only=True,
            output_loading_info=True,
        )
    except pickle.UnpicklingError as error:
        raise SetupError(f"the weights in {folder} must hold only tensors") from error
    except (OSError, ValueError) as error:
        raise SetupError(f"the model in {folder} cannot be loaded: {error}") from error
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise SetupError(
            f"the model in {folder} lacks {len(missing)} weights, such as {missing[0]}"
        )
    try:
        return model.eval().requires_grad_(False).to(device)
    except (AssertionError, RuntimeError) as error:  # A torch built without CUDA asserts.
        raise SetupError(f"the model cannot be put on the device {device!r}: {error}") from error


def longest_sequence(stated: int | None, config: Any) -> int:
    """The most tokens that both the tokenizer's settings and the positions allow."""
    text = config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or _MOST_TOKENS
    if config.model_type in PADDED_POSITIONS:
        positions -= config.pad_token_id + 1
    return int(min(stated or _MOST_TOKENS, positions, _MOST_TOKENS))
