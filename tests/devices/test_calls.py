"""Every public call on the simulated device, against the same call on the CPU."""

import pytest

from tests.device_check.calls import CALLS, compare


@pytest.mark.parametrize("name", CALLS)
def test_it_gives_what_the_cpu_gives(name, device):
    compare(name, device)
