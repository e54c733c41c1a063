"""The power limit, and the voltage that each clock needs."""

from typing import Any

import numpy as np

from ..keys import Amount, Rate, Section, key


class PowerKeys(Section):
    """A launch that would draw more than the limit runs its compute units at a lower clock and voltage."""

    limit_w: Rate | None = key(
        None, "of one chip with its DRAM; follows w_per_mm2 unless given", examples=[700]
    )
    w_per_mm2: Amount = key(0, "what its cooling removes, if limit_w is not given; 0 for no limit")
    min_clock_ghz: Rate | None = key(None, "lowest clock; 40% of clock_ghz unless given", examples=[0.8])
    reference_clock_ghz: Rate | None = key(
        None, "clock at whose voltage the [energy] keys hold; clock_ghz unless given", examples=[1.0]
    )
    voltage_slope: Amount = key(
        0.7, "percent by which the voltage moves for a percent of the reference clock", le=2
    )
    min_voltage: Rate = key(0.75, "lowest voltage, as a share of that at the reference clock", le=1)

    def voltage(self, clock_ghz: Any, top_clock_ghz: float) -> Any:
        """As a share of that at the reference clock."""
        above = clock_ghz / (self.reference_clock_ghz or top_clock_ghz) - 1
        return np.maximum(1 + self.voltage_slope * above, self.min_voltage)
