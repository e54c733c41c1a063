"""Functions that are composed of views and ops must replay alike by batch, by record and from a saved log."""

import numpy as np
import pytest
from language_harness import define, kernel_source

import tapein
from sim_engine.data_executor import DataExecutor
from sim_engine.memory_store import MemoryStore

X = np.random.default_rng(2).integers(-3, 4, (6, 32)).astype(np.float32)
LATEST = """
@jit
def latest(a, b):
    return a if b == 0 else b
"""


def latest_not_zero(row):
    return row[np.maximum.accumulate(np.arange(len(row)) * (row != 0))]


@pytest.mark.parametrize(
    ("expression", "of_row"),
    [
        ("tl.associative_scan(v, 0, latest, reverse=True)", lambda row: latest_not_zero(row[::-1])[::-1]),
        ("v + tl.reduce(v, 0, latest)", lambda row: row + latest_not_zero(row)[-1]),
        ("v * tl.sum(tl.topk(v, 4))", lambda row: row * np.sort(row)[-4:].sum()),
        ("tl.bitonic_merge(tl.sort(v, descending=True))", np.sort),
        ("tl.histogram(v.to(tl.int32) + 3, 32)", lambda row: np.bincount(row.astype(int) + 3, minlength=32)),
        ("tl.gather(v, tl.abs(v).to(tl.int32), 0)", lambda row: row[abs(row).astype(int)]),
        ("tl.interleave(*tl.split(v.reshape(16, 2))[::-1])", lambda row: row[np.arange(32) ^ 1]),
        ("v + tl.rand(42, 0)", lambda row: row + np.float32(0.77408016)),
    ],
)
def test_every_way_of_replaying_agrees(expression, of_row, tmp_path):
    body = (
        f"i = tl.program_id(0) * 32 + tl.arange(0, 32)\nv = tl.load(x + i)\ntl.store(out + i, {expression})"
    )
    kernel, expected = (
        define(LATEST + kernel_source(["x", "out"], body))["kernel"],
        np.array([*map(of_row, X)]),
    )
    dev = tapein.Device("edge", verify_data=True)
    out = dev.empty(X.shape)
    kernel[len(X)](dev.tensor(X), out)
    dev.expect(out, expected)
    log = dev.result().engine.op_log
    np.testing.assert_array_equal(out.data, expected)

    store = MemoryStore()
    DataExecutor(list(log), store).run()
    np.testing.assert_array_equal(store.read("hbm", out.address, shape=X.shape, dtype="f32"), expected)
    log.save(tmp_path / "saved.tape")
    assert tapein.replay(tmp_path / "saved.tape").verified
