"""One method to trace, and the copy of the module that it runs on."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..passes.errors import ModelError

Arguments = dict[str, Any]


@dataclass(frozen=True)
class EntryPoint:
    """``function`` takes the module and arguments by name. The ``examples`` differ only in their tensors.

    ``defaults`` go into the traced method's signature. ``is_lenient`` is for a model that its user cannot
    edit: a branch that would be refused is guarded at run time, and the arguments' ranks are not checked.
    With ``traces_ints``, the module's ``int(size)`` stays a traced value.
    """

    function: Callable[[Any, Arguments], Any]
    examples: Sequence[Arguments]
    defaults: Arguments = field(default_factory=dict)
    is_lenient: bool = False
    traces_ints: bool = False


def eval_copy(module: nn.Module, shares_parameters: bool = True) -> nn.Module:
    """A copy in evaluation mode, so that each run starts from the same state."""
    attributes = [x for part in module.modules() for x in vars(part).values()]
    # Deepcopy refuses a tensor that autograd computed, such as the weight that weight norm leaves.
    shared = {id(x): x.detach() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    shared |= {id(x): x for x in module.parameters() if shares_parameters}
    try:
        return copy.deepcopy(module, shared).eval()
    except Exception as error:
        raise ModelError(
            f"This {type(module).__name__} cannot be copied ({error}), so tracing might change it. Trace it "
            "with jitquant.trace(model, example) and pass the result."
        ) from error
