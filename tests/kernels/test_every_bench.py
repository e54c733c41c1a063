import pytest

import tapein
from tapein.runtime.benches import installed_benches


@pytest.mark.parametrize(
    "name", [name for name, x in installed_benches().items() if "tapein_kernels" in x.__module__]
)
def test_its_defaults_run_with_no_finding(name):
    result = tapein.run(name)
    assert result.time_ns > 0 and not result.findings
