"""Writes and reads ``Node.origin``. Prepared models store origins, so their spelling is a format.

forward.5.0b1.0    a call stack: node 5 of forward, node 0 of its callee, node 0 of that one's block 1
forward.5c2.0      the same, in the third of the modules that node 5 chooses from
12                 the node's place in a trainable program
12r0               the first of the nodes that replace it
"""

import re


def of_node(outer: str, index: int) -> str:
    return f"{outer}.{index}"


def of_block(owner: str, index: int) -> str:
    return f"{owner}b{index}"


def of_choice(call: str, key: object) -> str:
    return f"{call}c{key}"


def of_place(index: int) -> str:
    return str(index)


def of_part(replaced: str, index: int) -> str:
    return f"{replaced}r{index}" if replaced else ""


def is_part_of(origin: str, replaced: str) -> bool:
    return origin.startswith(f"{replaced}r")


def method(origin: str) -> str:
    """The public method at the bottom of a call stack."""
    return origin.partition(".")[0]


def place(origin: str) -> str:
    """The origin of the trainable program's node that this is, or is a part of."""
    return re.split(r"\D", origin, maxsplit=1)[0]
