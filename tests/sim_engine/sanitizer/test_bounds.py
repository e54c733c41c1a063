import numpy as np
import pytest

import tapein
import tapein.language as tl


@tapein.jit
def strided_copy(x, y, first, stride, n):
    i = tl.arange(0, 4)
    tl.store(y + i, tl.load(x + first + i * stride, mask=i < n, other=0))


LINE = strided_copy.fn.__code__.co_firstlineno + 3


@pytest.mark.parametrize("verify_data", [False, True])
@pytest.mark.parametrize(
    ("view", "first", "stride", "n", "element"),
    [
        (slice(0, 3), 0, 1, 3, None),
        (slice(0, 3), 0, 1, 4, 3),
        (slice(2, 8), -1, 1, 4, -1),
        (slice(0, 6, 2), 0, 2, 3, None),
        (slice(0, 6, 2), 0, 2, 4, 6),
        (slice(0, 8, 2), 0, 1, 2, 1),
        (slice(0, 0), 0, 1, 1, 0),
        (slice(0, 8), 1 << 30, 1, 1, 1 << 30),
    ],
)
def test_a_lane_outside_its_tensor_is_a_finding(view, first, stride, n, element, verify_data):
    dev = tapein.Device(verify_data=verify_data)
    strided_copy[(1,)](dev.random(8)[view], dev.empty(4), first, stride, n)
    result = dev.result()
    assert result.ok is (element is None)
    if element is not None:
        (finding,) = result.findings
        assert (finding.kind, finding.severity, finding.file, finding.line) == (
            "out_of_bounds",
            "error",
            __file__,
            LINE,
        )
        assert f"reads element {element} " in finding.message


def test_without_the_sanitizer_a_stray_store_is_quiet_and_harms_no_neighbour():
    dev = tapein.Device(verify_data=True, sanitize=False)
    y, neighbour = dev.empty(3), dev.zeros(4)
    strided_copy[(1,)](dev.full(4, 1), y, 0, 1, 4)
    assert dev.result().ok and y.data.tolist() == [1, 1, 1] and not np.any(neighbour.data)
