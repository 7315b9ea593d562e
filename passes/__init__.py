"""The compiler, installed as ``jitquant.passes``.

``flatten`` turns a ScriptModule into a ``Program``, ``run`` applies passes to it by name, and
``Program.to_module`` turns it back. ``PASSES`` lists the passes.
"""

from . import pipelines
from .program import Program
from .program.flatten import flatten
from .program.runner import PASSES, Pass, register_pass, run, run_on_module
from .targets import registry as registry  # It declares the built-in targets' namespaces.

__all__ = ["PASSES", "Pass", "Program", "flatten", "pipelines", "register_pass", "run", "run_on_module"]
