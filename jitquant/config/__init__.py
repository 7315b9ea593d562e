"""What the user asks for: rules, the other forms that stand for rules, and recipe files."""

from .forms import Config, as_rules
from .recipes import load_recipe, save_recipe
from .rules import Rule

__all__ = ["Config", "Rule", "as_rules", "load_recipe", "save_recipe"]
