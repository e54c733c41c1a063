import itertools

import numpy as np
import pytest

import tapein
import tapein.language as tl


def races(dev):
    return [finding for finding in dev.result().findings if finding.kind == "race"]


@tapein.jit
def move(cells, sources, targets):
    i = tl.program_id(0) * 2 + tl.arange(0, 2)
    tl.store(cells + tl.load(targets + i), tl.load(cells + tl.load(sources + i)) + tl.program_id(0))


@pytest.mark.parametrize("seed", range(40))
def test_a_race_is_found_exactly_when_some_pair_of_programs_has_one(seed):
    rng = np.random.default_rng(seed)
    sources, targets = rng.integers(0, 40, (2, 3, 2))
    expected = any(
        set(targets[a]) & {*sources[b], *targets[b]} for a, b in itertools.permutations(range(3), 2)
    )
    dev = tapein.Device(overrides={"pe.count": int(rng.integers(1, 4))})
    move[(3,)](dev.zeros(40), dev.tensor(sources), dev.tensor(targets))
    assert bool(races(dev)) is expected


def test_interleaved_strides_permutations_atomics_and_separate_launches_are_no_races():
    @tapein.jit
    def friendly(x, order, shuffled, total):
        i = tl.program_id(0) + 4 * tl.arange(0, 8)
        tl.store(x + i, tl.load(x + i) + 1)
        tl.store(shuffled + tl.load(order + i), i)
        tl.atomic_add(total + i % 2, 1)
        tl.atomic_max(total, 3)

    dev = tapein.Device(verify_data=True)
    tensors = (
        dev.zeros(32),
        dev.tensor(np.random.default_rng(0).permutation(32)),
        dev.empty(32),
        dev.zeros(2, "i32"),
    )
    for _ in range(2):
        friendly[(4,)](*tensors)
    assert not dev.result().findings


def test_a_race_names_both_lines():
    @tapein.jit
    def shift(x):
        value = tl.load(x + tl.program_id(0) + 1)
        tl.store(x + tl.program_id(0), value)

    dev, line = tapein.Device(), shift.fn.__code__.co_firstlineno + 2
    shift[(2,)](dev.random(3))
    (race,) = races(dev)
    assert (race.line, race.other_line) == (line + 1, line)
    assert (
        f"program 1 writes 'x'[1] at line {line + 1}, and program 0 reads it at line {line}" in race.message
    )


@pytest.mark.parametrize(("how", "racy"), [("inside", False), ("after", True), ("two locks", True)])
def test_a_lock_orders_only_what_it_encloses(how, racy):
    @tapein.jit
    def locked(locks, total, HOW: tl.constexpr):
        lock = locks + (tl.program_id(0) % 2 if HOW == "two locks" else 0)
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        value = tl.load(total) + 1
        if HOW != "after":
            tl.store(total, value)
        tl.atomic_xchg(lock, 0)
        if HOW == "after":
            tl.store(total, value)

    dev = tapein.Device(overrides={"pe.count": 4})
    locked[(10,)](dev.zeros(2, "i32"), dev.zeros(1), how)
    assert bool(races(dev)) is racy


@pytest.mark.parametrize("checks_count", [True, False])
def test_the_last_program_to_count_may_read_what_all_stored(checks_count):
    @tapein.jit
    def last_one_sums(parts, count, out, CHECKS: tl.constexpr):
        tl.store(parts + tl.program_id(0), tl.program_id(0))
        arrived = tl.atomic_add(count, 1)
        if (arrived if CHECKS else tl.program_id(0)) == 7:
            tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 8))))

    dev = tapein.Device(verify_data=True, overrides={"pe.count": 1, "pe.max_programs": 1})
    out = dev.empty(1)
    last_one_sums[(8,)](dev.empty(8), dev.zeros(1, "i32"), out, checks_count)
    assert out.data[0] == 28
    assert bool(races(dev)) is not checks_count


@pytest.mark.parametrize(("count", "racy"), [(0, True), (1, True), (2, False)])
def test_a_wait_orders_only_the_signals_that_it_needs(count, racy):
    """Sender 0 always arrives first, but a count of 1 does not promise that."""

    @tapein.jit
    def gather(x, slow, out, arrived, COUNT: tl.constexpr):
        me = tl.program_id(0)
        if me == 2:
            tl.wait(arrived, COUNT)
            tl.store(out, tl.load(x))
        else:
            tl.store(x + me, tl.sum(tl.load(slow + tl.arange(0, 1 << 16), mask=me == 1, other=0)))
            tl.signal(arrived)

    dev = tapein.Device()
    gather[(3,)](dev.zeros(2), dev.zeros(1 << 16), dev.empty(1), dev.semaphores(), count)
    assert bool(races(dev)) is racy


@pytest.mark.parametrize("credits", [True, False])
def test_a_reused_buffer_needs_its_readers_credits(credits):
    @tapein.jit
    def broadcast(slot, out, full, free, CREDITS: tl.constexpr):
        for step in range(4):
            if tl.program_id(0) == 0:
                tl.wait(free, 3 * step * CREDITS)
                tl.store(slot, step)
                tl.signal(full)
            else:
                tl.wait(full, step + 1)
                tl.store(out + tl.program_id(0) * 4 + step, tl.load(slot))
                tl.signal(free)

    dev = tapein.Device()
    broadcast[(4,)](dev.empty(1), dev.empty(16), dev.semaphores(), dev.semaphores(), int(credits))
    assert bool(races(dev)) is not credits
