"""The event loop against its oracle: a SimPy process for every op, and a Resource for every server."""

import importlib
import math
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import simpy
from sample_kernels import random_overrides, run_random_kernel

import tapein
from hw_models.compile.dispatch import places
from hw_models.sim.gates import Alarm
from hw_models.sim.machine import ChipMachine
from sim_engine.ir.timing import Unit


class PlainMachine(ChipMachine):
    """Shares the costs and the schedule with the real machine, but none of its short cuts."""

    def simulate(self, run, system):
        self.env, self.memory = simpy.Environment(system.env.now), run.memory
        self.servers = [simpy.Resource(self.env) for _ in system.servers.clocks]
        self.lines = defaultdict(OrderedDict)  # by level and instance
        units = defaultdict(lambda: defaultdict(lambda: simpy.Resource(self.env)))
        for rank, (pe, _, waiting) in enumerate(
            places(run.kernel, run.plans, run.hardware.noc, run.residency), 2
        ):
            self.env.process(self.slot(pe, units[pe], Alarm(self.env, rank), waiting))
        self.env.run()
        return self.env.now

    def slot(self, pe, units, my_turn, waiting):
        env = self.env
        for plan, row in waiting:
            plan.pe[row], plan.limit[row] = pe, 0
            yield my_turn.after(math.ceil(self.chip.pe.dispatch_cycles * self.chip.cycle_ps))
            steps, issues = plan.steps(row), []
            done = [env.event() for _ in steps]
            tiles = iter(plan.tiles[row].tolist())
            for (unit, waits, _, cost), finished in zip(steps, done):
                if unit != Unit.DMA and not plan.shared:
                    env.process(self.compute(units[unit], [done[i] for i in waits], cost, finished))
            for (unit, waits, holds_up, cost), finished in zip(steps, done):
                if holds_up:
                    yield env.all_of([done[i] for i in waits])
                    yield my_turn.after(0)
                if unit == Unit.DMA:
                    issues.append(env.now)
                    yield from self.transfer(pe, cost, next(tiles, None), finished, my_turn)
                elif plan.shared:
                    env.process(self.compute(units[unit], [done[i] for i in waits], cost, finished))
            yield env.all_of(done)
            yield my_turn.after(0)
            plan.end_ps[row], plan.issue_ps[row] = [event.value for event in done], issues

    def compute(self, unit, operands, duration_ps, finished):
        with unit.request() as turn:
            yield turn
            yield self.env.all_of(operands)
            yield self.env.timeout(duration_ps)
        finished.succeed(self.env.now)

    def transfer(self, pe, kind, tile, finished, my_turn):
        levels = self.hardware.caches
        caches = [self.lines[level, pe // level.pes if level.pes else 0] for level in levels]
        holders = [i for i, lines in enumerate(caches) if tile in lines]
        hit = holders[0] if holders and not self.memory.transfers.kinds[kind].is_write else None
        fill = [] if hit is None else [caches[hit][tile][0]]
        route, bursts = self.memory.routes(pe, hit)[kind], []
        for number in range(route.bursts):
            if number >= 2:
                yield bursts[number - 2]
                yield my_turn.after(0)
            stops = [*(stop[:2] for stop in route.stops), *zip(*route.counted_ps())]
            visits = [self.env.process(self.visit(*stop)) for stop in stops]
            bursts.append(self.env.process(self.after(visits, route.latency_ps)))
        self.env.process(self.finish([bursts[-1], *fill], finished))
        if hit is not None and tile in caches[hit]:
            caches[hit].move_to_end(tile)
        for level, lines in zip(levels[:hit], caches) if route.cached else ():
            lines[tile] = finished, self.memory.line_bytes[kind]
            lines.move_to_end(tile)
            while sum(nbytes for _, nbytes in lines.values()) > level.spec.size_mib * 2**20:
                lines.popitem(last=False)

    def visit(self, server, service_ps):
        with self.servers[server].request() as turn:
            yield turn
            yield self.env.timeout(service_ps)

    def after(self, events, delay_ps):
        yield self.env.all_of(events)
        yield self.env.timeout(delay_ps)

    def finish(self, events, finished):
        yield self.env.all_of(events)
        finished.succeed(self.env.now)


def with_other_parts(overrides, rng):
    """Clusters, dies, no DRAM, and the example's memory level and engine."""
    dies, cluster_pes = int(rng.choice([1, 2, 4])), int(rng.choice([1, 2, 3]))
    overrides = overrides | {
        "pe.count": dies * cluster_pes * int(rng.integers(1, 4)),
        "dies.count": dies,
        "dies.link_gb_s": float(rng.choice([5, 500])),
        "cluster.pes": cluster_pes,
        "cluster.size_mib": float(rng.choice([0, 0.003, 4])),
        "cluster.bandwidth_gb_s": float(rng.choice([10, 300])),
        "hbm.interleave": "hashed",
    }
    if rng.random() < 0.3:
        mode = "scratchpad" if overrides["cluster.size_mib"] > 1 else "cache"
        return overrides | {"hbm.kind": "none", "cache.size_mib": 0, "cluster.mode": mode}
    return overrides | (
        {"stacked.size_mib": 0.01, "stacked.bandwidth_gb_s": 50} if rng.random() < 0.4 else {}
    )


@pytest.mark.parametrize("seed", range(110))
def test_every_op_starts_and_ends_when_the_plain_model_says(seed, own_parts):
    rng = np.random.default_rng(seed)
    overrides = random_overrides(rng)
    dev = tapein.Device(overrides=overrides if seed < 60 else with_other_parts(overrides, rng))
    if seed < 100:
        run_random_kernel(dev, rng)
    else:
        dev = tapein.Device(dev.chip, overrides={"butterfly.lanes": 256, "pe.register_kib": 0})
        importlib.import_module("own_parts").rotate(dev, blocks=20)
    (launch,) = dev.engine.op_log.launches
    plain = PlainMachine(dev.chip).time_launch(launch.kernel)
    assert plain.duration_ps == launch.timing.duration_ps
    for expected, actual in zip(plain.groups, launch.timing.groups):
        np.testing.assert_array_equal(actual.pe, expected.pe)
        np.testing.assert_array_equal(actual.start_ps, expected.start_ps)
        np.testing.assert_array_equal(actual.end_ps, expected.end_ps)
