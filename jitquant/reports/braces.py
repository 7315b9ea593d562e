"""Writes many names as a few patterns, such as ``layers.{0..4,6}.mlp.{up,down}:linear``.

A pattern stands for every choice from each pair of braces, as in a shell. So the patterns give exactly the
names that went in: one that is missing from a block is missing from the patterns too.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

# A number, a word or any other character. A leading zero stands alone, so that a number has one spelling.
_TOKEN = re.compile(r"0|[1-9][0-9]{0,8}|[^\W\d]+|.", re.DOTALL)
# To split shorter braces than these would add lines and save little width.
_SHORT_BRACES = 24

# The choices for each token of a name.
_Pattern = tuple[tuple[str, ...], ...]


def family(name: str) -> str:
    """The name without its numbers, which is the same for the same op in every block."""
    return re.sub(r"[0-9]+", "*", name)


def op_of(name: str) -> str:
    """``linear`` for ``encode/layers.0:linear#1``."""
    return name.rpartition(":")[2].partition("#")[0].rpartition("/")[2]


def patterns(names: Iterable[str], width: int) -> list[str]:
    """Patterns for these names, in their order, and no wider than ``width`` where the names allow it."""
    found: list[_Pattern] = [tuple((token,) for token in _TOKEN.findall(name)) for name in names]
    places = range(max(map(len, found), default=0))
    # Blocks are joined before the layers in them, so that an odd block does not break up the others.
    for place in places:
        found = _joined(found, place, numbers=True)
    for place in reversed(places):
        found = _joined(found, place, numbers=False)
    return [_formatted(part) for pattern in found for part in _split_to_fit(pattern, width)]


def _joined(found: list[_Pattern], place: int, numbers: bool) -> list[_Pattern]:
    """Those that differ only in the number at ``place``, or in the word of the path there, become one."""
    choices: dict[tuple[_Pattern, _Pattern | None], list[str]] = defaultdict(list)
    for pattern in found:
        if place < len(pattern) and _may_vary(pattern, place, numbers):
            choices[pattern[:place], pattern[place + 1 :]] += pattern[place]
        else:
            choices[pattern, None] = []
    return [
        before if after is None else (*before, tuple(tokens), *after)
        for (before, after), tokens in choices.items()
    ]


def _may_vary(pattern: _Pattern, place: int, numbers: bool) -> bool:
    token = pattern[place][0]
    if numbers:
        return _is_number(token)
    return token.isidentifier() and (":",) in pattern[place:]


def _is_number(token: str) -> bool:
    return token.isascii() and token.isdigit()


def _split_to_fit(pattern: _Pattern, width: int) -> Iterator[_Pattern]:
    """The pattern, or else parts of it, with its widest braces split."""
    if len(_formatted(pattern)) <= width:
        yield pattern
        return
    place = max(range(len(pattern)), key=lambda index: len(_braces(pattern[index])))
    tokens = _in_order(pattern[place])
    if len(tokens) == 1 or len(_braces(pattern[place])) <= _SHORT_BRACES:
        yield pattern
        return
    middle = len(tokens) // 2
    for half in (tokens[:middle], tokens[middle:]):
        yield from _split_to_fit((*pattern[:place], half, *pattern[place + 1 :]), width)


def _in_order(tokens: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted(tokens, key=int)) if _is_number(tokens[0]) else tokens


def _formatted(pattern: _Pattern) -> str:
    return "".join(map(_braces, pattern))


def _braces(tokens: tuple[str, ...]) -> str:
    if len(tokens) == 1:
        return tokens[0]
    choices = _ranges(sorted(map(int, tokens))) if _is_number(tokens[0]) else tokens
    return "{" + ",".join(choices) + "}"


def _ranges(numbers: list[int]) -> Iterator[str]:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    for run in runs:
        yield f"{run[0]}..{run[-1]}" if len(run) > 2 else ",".join(map(str, run))
