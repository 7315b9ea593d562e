import pytest
from support import ROOT, python

from jitquant.passes.targets import server


@pytest.mark.skipif(not server.is_available(), reason="the page lists the server target")
def test_the_page_of_ops_is_current():
    """In a process of its own, as other tests register ops."""
    code = f"import runpy; print(runpy.run_path({str(ROOT / 'tools/op_table.py')!r})['page'](), end='')"
    finished = python("-c", code)
    assert finished.stdout == (ROOT / "docs/reference/ops.md").read_text(), (
        f"Run tools/op_table.py. {finished.stderr}"
    )
