from collections import Counter

import numpy as np
import pytest

import tapein
import tapein.language as tl
from hw_models.topology import Network


@tapein.jit
def square(x, y, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    at = (tl.program_id(0) * BLOCK + i[:, None]) * BLOCK + i[None, :]
    block = tl.load(x + at)
    tl.store(y + at, tl.dot(block, block).to(tl.float16))


def programs_on_each_pe(programs, overrides, **options):
    dev = tapein.Device(overrides=overrides)
    x, y = (dev.empty((programs * 128, 128), "f16") for _ in range(2))
    square[(programs,)](x, y, BLOCK=128, **options)
    (launch,) = dev.engine.op_log.launches
    return Counter(np.concatenate([group.pe for group in launch.timing.groups]).tolist())


@pytest.mark.parametrize(("shape", "total"), [((4, 4), 16), ((4, 5), 17), ((11, 12), 128), ((1, 9), 9)])
def test_any_number_of_pes_is_distinct_and_shares_the_rows_evenly(shape, total):
    network = Network("mesh", shape, total, 8)
    for count in range(1, total + 1):
        chosen = network.spread(count)
        assert len(set(chosen)) == count and 0 == min(chosen) <= max(chosen) < total
        assert max(Counter(pe // shape[1] for pe in chosen).values()) <= -(-count * shape[1] // total)


def test_few_programs_spread_over_rows_and_columns_unless_pinned():
    used = programs_on_each_pe(8, {"pe.count": 64})
    assert len({pe // 8 for pe in used}) == 8 and len({pe % 8 for pe in used}) >= 6
    assert sorted(programs_on_each_pe(8, {"pe.count": 64}, pinned=True)) == list(range(8))


@pytest.mark.parametrize("programs", [41, 75, 112])
def test_no_pe_takes_more_than_its_share_of_equal_programs(programs):
    taken = programs_on_each_pe(programs, {"pe.count": 17, "hbm.stacks": 16}, programs_per_pe=2)
    assert sum(taken.values()) == programs and max(taken.values()) == -(-programs // 17)
