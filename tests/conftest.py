import pytest
import torch
from hypothesis import HealthCheck, settings

from jitquant.custom import mappings
from jitquant.passes.backend import turbo_library
from jitquant.passes.backend.packing import using_engine
from jitquant.passes.bridge import build
from jitquant.passes.ir import namespaces
from jitquant.passes.ops import composite_table, table
from jitquant.passes.program import runner
from jitquant.passes.targets import registry
from jitquant.passes.targets.engines import ENGINES

pytest_plugins = ["behaviour"]

_QUIET = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=50, derandomize=True, **_QUIET)
settings.register_profile("long", max_examples=1000, **_QUIET)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_collectstart():
    """Some tests' parameters are modules, whose weights are drawn when the file is imported."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def built_extension():
    """Its first use says so on stderr, which would fail whichever test reads that."""
    build.load()


@pytest.fixture(scope="session")
def kernel_library():
    turbo_library.LIBRARY.load()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=ENGINES)
def engine(request):
    """Runs a test under each engine that this machine has."""
    if request.param not in torch.backends.quantized.supported_engines:
        pytest.skip(f"no {request.param} engine")
    with using_engine(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def forget_registrations():
    """Ops, passes, targets and custom modules are registered for the whole process."""
    tables = [table._ENTRIES, registry._FACTORIES, registry._AMENDMENTS, runner.PASSES, runner._PREDECESSORS]
    tables += [mappings._OBSERVED, mappings._QUANTIZED, namespaces._DECLARED]
    tables += [composite_table._COMPOSITES]
    before = list(map(dict, tables))
    yield
    for now, then in zip(tables, before, strict=True):
        now.clear()
        now.update(then)
