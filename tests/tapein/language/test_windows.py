"""Block pointers and tensor descriptors."""

import numpy as np
import pytest
from language_harness import launch, op_names

from tapein import KernelError
from tapein.language.host import TensorDescriptor

X = np.arange(1, 31, dtype=np.float32).reshape(5, 6)
POINTER = "p = tl.make_block_ptr(x, (5, 6), (6, 1), ({}, {}), (4, 4), (1, 0))\n"
DESCRIPTOR = "d = tl.make_tensor_descriptor(x, [5, 6], [6, 1], [4, 4]{})\n"
KEEP = "\ni = tl.arange(0, 4)\ntl.store(out + i[:, None] * 4 + i, tile)"


def loaded(body, x=X):
    out = np.zeros((4, 4), np.float32)
    assert launch(body + KEEP, x=x, out=out).ok
    return out


def window(row, column, padding=0.0):
    return np.pad(X, 4, constant_values=padding)[row + 4 : row + 8, column + 4 : column + 8]


@pytest.mark.parametrize(("row", "column"), [(0, 0), (3, 4), (-2, -1)])
@pytest.mark.parametrize(("option", "padding"), [("zero", 0.0), ("nan", np.nan)])
def test_lanes_beyond_either_end_are_padding(row, column, option, padding):
    by_pointer = (
        POINTER.format(row, column) + f"tile = tl.load(p, boundary_check=(0, 1), padding_option='{option}')"
    )
    by_descriptor = DESCRIPTOR.format(f", '{option}'") + f"tile = d.load([{row}, {column}])"
    for body in (by_pointer, by_descriptor):
        np.testing.assert_array_equal(loaded(body), window(row, column, padding))


def test_only_the_named_axes_are_guarded():
    tile = loaded(POINTER.format(0, 4) + "tile = tl.load(p, boundary_check=(0,))")
    assert tile[0].tolist() == [5, 6, 7, 8]


def test_advance_leaves_the_old_pointer_where_it_was():
    body = POINTER.format(0, 0) + "q = tl.advance(p, (1, 2))\ntile = tl.load(q) * 100 + p.load()"
    np.testing.assert_array_equal(loaded(body), window(1, 2) * 100 + window(0, 0))


@pytest.mark.parametrize(
    "body",
    [
        POINTER.format(3, 4) + "tl.store(p, tl.zeros((4, 4), p.dtype.element_ty), boundary_check=(0, 1))",
        DESCRIPTOR.format("") + "tl.store_tensor_descriptor(d, [3, 4], tl.zeros(d.block_shape, d.dtype))",
        DESCRIPTOR.format("") + "d.atomic_add([3, 4], -tl.load_tensor_descriptor(d, [3, 4]))",
    ],
)
def test_writes_stop_at_the_edge(body):
    x, expected = X.copy(), X.copy()
    expected[3:, 4:] = 0
    assert launch(body, x=x).ok
    np.testing.assert_array_equal(x, expected)


def test_gather_and_scatter_move_whole_rows():
    start = "d = tl.make_tensor_descriptor(x, [5, 6], [6, 1], [1, 4])\nrows = 6 - 2 * tl.arange(0, 4)\n"
    np.testing.assert_array_equal(loaded(start + "tile = d.gather(rows, 1)"), [[0] * 4, *X[[4, 2, 0], 1:5]])
    x = X.copy()
    launch(start + "d.scatter(tl.zeros((4, 4), tl.float32), rows, 0)", x=x)
    assert x[:, 0].tolist() == [0, 7, 0, 19, 0]


def test_a_descriptor_made_on_the_host():
    descriptor = TensorDescriptor.from_tensor(X, [4, 4])
    np.testing.assert_array_equal(loaded("tile = x.load([x.shape[0] - 2, 4])", descriptor), window(3, 4))


def test_a_window_costs_what_plain_pointers_do():
    start = "acc = tl.zeros((32, 32), tl.float32)\ni = tl.arange(0, 32)\nat = i[:, None] * 100 + i\n"
    loop = "for k in range(0, 100, 32):\n    acc += {}\ntl.store(x + at, acc)"
    plain = start + loop.format("tl.load(x + at + k, i + k < 100, 0.0)")
    descriptor = (
        start
        + "d = tl.make_tensor_descriptor(x, [32, 100], [100, 1], [32, 32])\n"
        + loop.format("d.load([0, k])")
    )
    one, other = (launch(body, x=np.ones((32, 100), np.float32)) for body in (plain, descriptor))
    assert op_names(one) == op_names(other)
    assert one.time_ns == other.time_ns


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (POINTER.format(0, 0) + "tl.load(p, mask=True)", "takes no mask"),
        (POINTER.format(0, 0) + "tl.load(p, boundary_check=(2,))", "axes from 0 to 1"),
        (POINTER.format(0, 0) + "tl.advance(p, (1,))", "2 integer scalars"),
        (POINTER.format(0, 0) + "tl.store(p, tl.zeros((2, 2), tl.float32))", "window holds"),
        ("tl.load(x, boundary_check=(0,))", "for block pointers"),
        ("tl.make_tensor_descriptor(x, [5, 3], [6, 2], [4, 4])", "last stride"),
        ("tl.make_tensor_descriptor(x, [5, 6], [6, 1], [4, 2])", "at least 16 bytes"),
        ("tl.make_tensor_descriptor(x, [1] * 6, [1] * 6, [4] * 6)", "1 to 5 axes"),
        (DESCRIPTOR.format(", 'one'"), "padding must be"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(KernelError, match=message):
        launch(body, x=X.copy())
