"""Making room in a prompt's tokens for items such as images.

>>> image = Replacement("image", target=[9], content=Placeholder.marking([7, 9, 9, 8], 9))
>>> prompt = update_prompt(TokenPrompt([1, 9, 2]), [image], {"image": 1})
>>> prompt.token_ids
(1, 7, 9, 9, 8, 2)
>>> prompt.ranges["image"][0].embed_positions
[2, 3]
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from swath.errors import InvalidInputError

Tokens: TypeAlias = str | Sequence[int]
"""Token ids, or text. Text stands for the tokens that it has on its own, with no special ones."""
Encode: TypeAlias = Callable[[str], Sequence[int]]


@dataclass(frozen=True)
class Start:
    """The position before the first token."""


@dataclass(frozen=True)
class End:
    """The position after the last token."""


@dataclass(frozen=True)
class AfterPrefix:
    """The position after these tokens, if the prompt starts with them."""

    prefix: Tokens


Target: TypeAlias = Tokens | Start | End | AfterPrefix


@dataclass(frozen=True)
class Placeholder:
    """The tokens that stand for one item, of which only some take its embeddings."""

    token_ids: Sequence[int]
    is_embed: Sequence[bool]

    def __post_init__(self) -> None:
        if len(self.token_ids) != len(self.is_embed):
            raise ValueError(f"{len(self.token_ids)} tokens have a mask of {len(self.is_embed)}")

    @classmethod
    def marking(cls, token_ids: Sequence[int], embed_token_id: int) -> "Placeholder":
        """One whose embeddings go wherever `embed_token_id` is; the other tokens frame them."""
        return cls(token_ids, [token == embed_token_id for token in token_ids])


Content: TypeAlias = Tokens | Placeholder
"""Plain tokens all take embeddings."""


@dataclass(frozen=True)
class _Update:
    modality: str
    target: Target
    content: Content | Callable[[int], Content]
    """The same for every item, or a function of the item's index."""


class Replacement(_Update):
    """Swaps each match of the target for the next item's placeholder."""


class Insertion(_Update):
    """Keeps each match of the target, and adds the next item's placeholder after it."""


@dataclass(frozen=True)
class PlaceholderRange:
    """Where one item's placeholder is in the updated prompt."""

    offset: int
    length: int
    is_embed: tuple[bool, ...]

    @property
    def embed_positions(self) -> list[int]:
        """The positions in the prompt that take the item's embeddings."""
        return [self.offset + index for index, taken in enumerate(self.is_embed) if taken]


@dataclass(frozen=True)
class TokenPrompt:
    """A tokenized prompt. An encoder-decoder model has two, and items go with the encoder's."""

    token_ids: Sequence[int]
    decoder_token_ids: Sequence[int] | None = None
    ranges: Mapping[str, Sequence[PlaceholderRange]] = field(default_factory=dict)
    """For each modality, a range in `token_ids` for each item, in the items' order."""


def update_prompt(
    prompt: TokenPrompt,
    updates: Sequence[Replacement | Insertion],
    item_counts: Mapping[str, int],
    encode: Encode | None = None,
) -> TokenPrompt:
    """The prompt with a placeholder for each item. `encode` is needed if an update holds text.

    Targets are matched in the original tokens alone, from left to right and without overlap. At
    one place, positions go before tokens, and otherwise the earlier update wins. Each match of
    tokens stands for one item; a position takes all the items of its modality that are still
    without a place. It is an error unless there are as many places as items.
    """
    original = tuple(prompt.token_ids)
    written: list[int] = []
    ranges: dict[str, list[PlaceholderRange]] = {modality: [] for modality in item_counts}
    places = dict.fromkeys([*item_counts, *(update.modality for update in updates)], 0)
    copied = 0
    for update, start, end in _matches(original, updates, encode):
        written += original[copied : start if isinstance(update, Replacement) else end]
        copied = end
        first, count = places[update.modality], item_counts.get(update.modality, 0)
        places[update.modality] = first + 1 if end > start else max(first, count)
        for index in range(first, min(places[update.modality], count)):
            placeholder = _placeholder(update, index, encode)
            mask = tuple(placeholder.is_embed)
            ranges[update.modality].append(PlaceholderRange(len(written), len(mask), mask))
            written += placeholder.token_ids
    for modality, found in places.items():
        if found != (count := item_counts.get(modality, 0)):
            raise InvalidInputError(
                f"the prompt has {found} {modality} placeholder(s) but the request has {count} "
                f"{modality} item(s); they must be equal in number"
            )
    return TokenPrompt((*written, *original[copied:]), prompt.decoder_token_ids, ranges)


def _matches(
    tokens: tuple[int, ...], updates: Sequence[_Update], encode: Encode | None
) -> Iterator[tuple[_Update, int, int]]:
    """Each match with its start and end, which are equal for a position."""
    positions: dict[int, list[_Update]] = {}
    by_first_token: dict[int, list[tuple[_Update, tuple[int, ...]]]] = {}
    for update in updates:
        target = update.target
        if isinstance(target, Start | End):
            positions.setdefault(0 if isinstance(target, Start) else len(tokens), []).append(update)
        elif isinstance(target, AfterPrefix):
            prefix = _ids(target.prefix, encode)
            if tokens[: len(prefix)] == prefix:
                positions.setdefault(len(prefix), []).append(update)
        elif wanted := _ids(target, encode):
            by_first_token.setdefault(wanted[0], []).append((update, wanted))
    at = 0
    while True:
        yield from ((update, at, at) for update in positions.get(at, ()))
        if at == len(tokens):
            return
        end = at + 1
        for update, wanted in by_first_token.get(tokens[at], ()):
            if tokens[at : at + len(wanted)] == wanted:
                end = at + len(wanted)
                yield update, at, end
                break
        at = end


def _placeholder(update: _Update, index: int, encode: Encode | None) -> Placeholder:
    content = update.content(index) if callable(update.content) else update.content
    if isinstance(content, Placeholder):
        return content
    token_ids = _ids(content, encode)
    return Placeholder(token_ids, [True] * len(token_ids))


def _ids(tokens: Tokens, encode: Encode | None) -> tuple[int, ...]:
    if not isinstance(tokens, str):
        return tuple(tokens)
    if encode is None:
        raise TypeError(f"an update holds the text {tokens!r}, so update_prompt needs `encode`")
    return tuple(encode(tokens))
