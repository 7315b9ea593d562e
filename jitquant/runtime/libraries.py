"""Loads the kernel libraries that a saved result names, which torch needs before it can read the file."""

from typing import NamedTuple

from ..passes.errors import ModelError
from ..passes.program import manifest
from ..passes.targets import registry
from .formats import File, pickled_attributes


class Need(NamedTuple):
    target: str
    library: str
    version: int


def load_for(file: File, name: str) -> list[Need]:
    """Load what an archive needs, and give the needs that no registered target meets.

    Those are no error yet, as the caller may have given torch the ops in another way.
    """
    unknown = []
    for need in _needs(file):
        library = registry.library_of(need.target)
        if library is None or library.name != need.library:
            unknown.append(need)
        elif library.version < need.version:
            raise ModelError(
                f"{name} needs version {need.version} of the kernel library {need.library}, and this is "
                f"version {library.version}. Upgrade it, or quantize the float model again."
            )
        else:
            library.load()
    return unknown


def remedy(need: Need) -> str:
    """The rest of a sentence that starts with the name of a file that could not be loaded."""
    return (
        f"cannot be loaded without the kernel library {need.library!r}. Register the target "
        f"{need.target!r} with jitquant.extend.register_target first."
    )


def _needs(file: File) -> list[Need]:
    plans = [content.get("plan", {}) for content in manifest.in_pickle(pickled_attributes(file))]
    return [Need(plan["target"], *item) for plan in plans for item in plan.get("libraries", {}).items()]
