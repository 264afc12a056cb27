"""What a text request is refused for, before any work is done on it."""

from swath.errors import InvalidInputError, LimitError
from swath.plugins import PreprocessJob
from swath.v1.model_pb2 import ModelInfo

# Tokenizing takes a few hundred bytes of memory for each character.
MOST_CHARACTERS = 1_000_000


def check_fit(job: PreprocessJob, processor: str, payload: str, task: str) -> None:
    """Refuse a payload or a model that the processor is not for."""
    job.check_payload(payload)
    if not job.model.HasField("text") or task not in job.model.tasks:
        raise InvalidInputError(
            f"{processor} needs a text model with the task {task!r}; "
            f"{job.model.name!r} has {', '.join(job.model.tasks)}"
        )
    if job.options:
        raise InvalidInputError(
            f"{processor} has no options in the config, but is given {', '.join(job.options)}"
        )


def check_count(model: ModelInfo, modality: str, count: int, noun: str) -> None:
    """Refuse more items than the model takes."""
    most = model.max_items.get(modality, 0)
    if count > most:
        error = LimitError if most else InvalidInputError
        raise error(
            f"the request has {count} {noun}; the model {model.name!r} takes at most {most}"
        )


def check_characters(count: int, what: str) -> None:
    if count > MOST_CHARACTERS:
        raise LimitError(f"{what} has {count} characters; the most is {MOST_CHARACTERS}")


def token_limit(model: ModelInfo, requested: int, least: int) -> int:
    """What `truncate_prompt_tokens` asks for."""
    most = model.text.max_tokens
    if requested == -1:
        return most
    if not least <= requested <= most:
        raise InvalidInputError(
            f"truncate_prompt_tokens is {requested}; it must be -1, or from {least} to {most}"
        )
    return requested
