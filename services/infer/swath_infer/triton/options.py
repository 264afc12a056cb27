"""The triton engine's settings."""

from pathlib import Path
from typing import Self

from pydantic import Field, JsonValue, NonNegativeFloat

from swath.config import ModelConfig, Section
from swath.errors import InvalidInputError
from swath_infer.engines.options import read_options
from swath_infer.triton.repository import Device


class TritonOptions(Section):
    address: str = ""
    """A running Triton's gRPC `host:port`. Without it, the engine starts its own."""
    name: str = ""
    """The model's name in that Triton; by default, the name that it is served under."""
    shared_memory: bool | None = None
    """Hand prompts over in /dev/shm; by default, only to the engine's own Triton."""
    wait_seconds: NonNegativeFloat | None = None
    """How long Triton may take to load the model: by default 5 at an address, and otherwise 900."""
    install_dir: Path | None = None
    """The folder that the nvidia-pytriton wheel was installed into."""
    device: Device = "cpu"
    hosted_options: dict[str, JsonValue] = Field(default_factory=dict)
    """The options of the engine inside Triton."""

    @classmethod
    def of(cls, name: str, model: ModelConfig) -> Self:
        options = read_options(cls, name, model)
        unused = {"install_dir", "device", "hosted_options"} if options.address else {"name"}
        if given := unused & options.model_fields_set:
            case = "with" if options.address else "without"
            raise InvalidInputError(
                f"models.{name}.options: {min(given)} has no effect {case} address"
            )
        return options

    @property
    def uses_shared_memory(self) -> bool:
        return not self.address if self.shared_memory is None else self.shared_memory

    @property
    def most_wait_seconds(self) -> float:
        default = 5 if self.address else 900
        return default if self.wait_seconds is None else self.wait_seconds
