import numpy as np
import pytest

import tapein
from tapein.estimates import Costs


def costs(**overrides):
    return Costs(tapein.load_chip("npu16", {key.replace("__", "."): x for key, x in overrides.items()}))


def test_dots_pay_for_folds_and_for_filling_the_array():
    # npu16 has one output-stationary array of 64 x 64, at 1 GHz.
    assert costs().dot_ns(128, 65, 100, "f16") == 4 * 100 + 126
    assert costs().dot_ns(np.array([64, 65]), 64, 100, "i8", accumulating=True).tolist() == [50, 100]


def test_vector_work_pays_for_passes_and_for_starting():
    assert costs().vector_ns(1025, plain_ops=2, special_ops=1) == 2 * (3 + 2) + (5 + 2)


def test_a_transfer_pays_for_its_bytes_or_for_its_runs():
    assert costs().transfer((64, 512), (4096, 1), 2).own_ns == pytest.approx(4 + 65536 / 256)
    assert costs(dma__cycles_per_run=10).transfer((64, 8), (4096, 1), 2).own_ns == pytest.approx(4 + 640)


def test_short_runs_waste_the_hbm():
    long_ns, short_ns = costs().transfer((np.array([1, 1024]), np.array([4096, 4])), (8192, 1), 2).hbm_ns
    assert long_ns == pytest.approx(8192 / costs().chip.hbm.sustained_bytes_per_ns)
    assert short_ns >= 4 * long_ns


def test_costs_are_equal_when_their_chips_are():
    assert len({costs(), costs(), costs(pe__count=3)}) == 2
