"""The IR: TorchScript's nodes and blocks in plain Python, with module paths and inline constants."""

from .builder import Builder
from .graph import Block, Constant, Node, Role, Value, constant
from .printer import show_block
from .verifier import InvalidIR, verify_block

__all__ = [
    "Block",
    "Builder",
    "Constant",
    "InvalidIR",
    "Node",
    "Role",
    "Value",
    "constant",
    "show_block",
    "verify_block",
]
