"""Batched replay against NumPy goldens, and against the same log replayed one record at a time."""

import numpy as np
import pytest
from sample_kernels import random_overrides, run_matmul, run_random_kernel

import tapein
import tapein.language as tl
from sim_engine.data_executor import DataExecutor
from sim_engine.memory_store import MemoryStore


def one_at_a_time(dev, tensor):
    store = MemoryStore()
    DataExecutor(list(dev.engine.op_log), store, max_workers=1).run()
    return store.read("hbm", tensor.address, tensor.shape, tensor.dtype)


@pytest.mark.parametrize("seed", range(40))
def test_records_replayed_on_tcm_addresses_give_the_batched_result(seed):
    rng = np.random.default_rng(seed)
    dev = tapein.Device(verify_data=True, overrides=random_overrides(rng))
    out = run_random_kernel(dev, rng)
    assert dev.result().verified
    np.testing.assert_allclose(one_at_a_time(dev, out), out.data, rtol=1e-5, atol=1e-5)


def test_the_result_does_not_depend_on_the_number_of_threads():
    def product(threads):
        return run_matmul(tapein.Device(verify_data=True, threads=threads), 700, 500, 300, (64, 64, 32)).data

    np.testing.assert_array_equal(product(1), product(3))


def test_programs_that_conflict_replay_in_the_order_of_the_log():
    @tapein.jit
    def pass_along(cells):
        tl.store(cells + tl.program_id(0) + 1, tl.load(cells + tl.program_id(0)) + 1)

    for overrides, expected in (
        ({"pe.count": 1, "pe.max_programs": 1}, [0, 1, 2, 3, 4]),
        ({}, [0, 1, 1, 1, 1]),
    ):
        dev = tapein.Device(verify_data=True, overrides=overrides)
        cells = dev.zeros(5, "i32")
        pass_along[(4,)](cells)
        assert cells.data.tolist() == one_at_a_time(dev, cells).tolist() == expected


def test_a_loaded_value_survives_a_later_store_to_its_cells():
    @tapein.jit
    def swap(x, y):
        i = tl.program_id(0) * 8 + tl.arange(0, 8)
        first, second = tl.load(x + i), tl.load(y + i)
        tl.store(x + i, second)
        tl.store(y + i, first)

    dev = tapein.Device(verify_data=True)
    x, y = dev.full(32, 1), dev.full(32, 2)
    swap[(4,)](x, y)
    assert (set(x.data), set(y.data)) == ({2}, {1})
