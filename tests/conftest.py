import zlib

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.simulated import FLAVOURS, device_named
from tests.zoo.registry import Kit

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the models are tiny, and test processes run side by side


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the slow ends of the large tables")
    parser.addoption(
        "--device", default="cpu", help=f"a torch device for the models, or one of {[*FLAVOURS]}"
    )


def pytest_configure(config):
    device_named(config.getoption("--device"))  # a simulated one has to exist before the first backward pass


def is_exhaustive(item):
    sampled = item.get_closest_marker("one_in")
    # Each simulated device gets a sample of its own.
    number = zlib.crc32((item.name + item.config.getoption("--device")).encode())
    return item.get_closest_marker("exhaustive") or (sampled and number % sampled.args[0])


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if is_exhaustive(item)])
        items[:] = [item for item in items if not is_exhaustive(item)]


def pytest_ignore_collect(collection_path, config):
    """Importing the simulation installs it, so it must not be searched for doctests."""
    needs_simulation = collection_path.name == "devices" and config.getoption("--device") not in FLAVOURS
    return needs_simulation or collection_path.name == "simulated" or None


@pytest.fixture(scope="session")
def device(request):
    return device_named(request.config.getoption("--device"))


@pytest.fixture
def k(device):
    """A seeded kit for a test's own model: five examples, in float64."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield Kit(5, torch.float64, device)


@pytest.fixture
def seeded_float64(device):
    """Tensors are made in float64 on the chosen device, from a seed that leaves the global state alone."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    with torch.random.fork_rng(devices=[]), device:
        torch.manual_seed(0)
        yield
    torch.set_default_dtype(before)
