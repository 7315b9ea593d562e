"""What import-linter cannot see. It holds the order of the layers; see pyproject.toml."""

import ast

from support import ROOT


def test_only_two_rooms_touch_torchs_internals_and_none_its_quantizer():
    # ``jitquant/passes`` is a link to ``passes``.
    paths = {path.resolve() for folder in ("jitquant", "passes") for path in (ROOT / folder).rglob("*.py")}
    assert ROOT / "passes" / "pipelines.py" in paths
    for path in paths:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        modules = [getattr(node, "module", None) or alias.name for node in imports for alias in node.names]
        assert not [m for m in modules if m.startswith(("torch.ao", "torch.quantization", "jitquant"))], path
        names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        names |= {alias.name for node in imports for alias in node.names}
        names |= {part for module in modules for part in module.split(".")}
        assert path.parent.name in ("ir", "bridge") or not names & {"_C", "_c"}, path


def test_only_targets_name_onednns_ops():
    paths = {path.resolve() for folder in ("jitquant", "passes") for path in (ROOT / folder).rglob("*.py")}
    naming = {path for path in paths if "onednn::" in path.read_text() or "ops.onednn" in path.read_text()}
    assert naming
    assert [path for path in naming if not path.is_relative_to(ROOT / "passes" / "targets")] == []
