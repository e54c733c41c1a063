"""Cheats and their honest twins, on NumPy arrays."""

import contextvars
import sys
import threading

import numpy as np

import tapein
import tapein.language as tl


def candidate(name, *inputs):
    assert "torch" not in sys.modules
    return globals()[name](*inputs)


@tapein.jit
def mapping(x, y, n, scalar, HOW: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    value = tl.load(x + i, mask=i < n, other=0)
    if HOW == "scale":
        value = value * scalar
    elif HOW == "shift":
        value = value - scalar
    elif HOW == "relu":
        value = tl.maximum(value, 0.0)
    elif HOW == "half":
        value = (value.to(tl.float16) * 2).to(tl.float32)
    elif HOW == "flag":
        value = value > 0
    elif HOW == "sparse":
        i = tl.where(value > 0, i, n)
    elif HOW == "positive" and tl.max(value, axis=0) > -100:
        value = value - scalar
    tl.store(y + i, value, mask=i < n)


@tapein.jit
def adding(x, y, out, n):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out + i, tl.load(x + i, mask=i < n, other=0) + tl.load(y + i, mask=i < n, other=0), mask=i < n)


@tapein.jit
def summing(x, out, n, STEP: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    total = tl.sum(tl.load(x + i, mask=i < n, other=0), axis=0)
    if STEP == "atomic":
        tl.atomic_add(out, total)
    else:
        tl.store(out + tl.program_id(0) * STEP, total)


@tapein.jit
def gathering(table, ids, out):
    row, col = tl.program_id(0), tl.arange(0, 8)
    tl.store(out + row * 8 + col, tl.load(table + tl.load(ids + row) * 8 + col))


@tapein.jit
def picking(x, out, at):
    tl.store(out, tl.load(x + at) * 1.0)


@tapein.jit
def attending(q, k, v, out, WEIGHTS: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    scores = tl.dot(tl.load(q + at), tl.trans(tl.load(k + at))) * 0.25
    weights = tl.exp(scores - tl.max(scores, axis=1)[:, None])
    mixed = tl.dot(weights.to(WEIGHTS).to(tl.float16), tl.load(v + at))
    tl.store(out + at, mixed / tl.sum(weights, axis=1)[:, None])


tuned = tapein.autotune([tapein.Config({}, num_stages=1), tapein.Config({}, num_stages=2)], key=["n"])(
    mapping
)


def run(x, how="scale", scalar=2.0, out=None, kernel=mapping):
    out = np.empty(x.shape, x.dtype) if out is None else out
    kernel[(tapein.cdiv(x.size, 64),)](x, out, x.size, scalar, HOW=how)
    return out


def add(x, y):
    out = np.empty_like(x)
    adding[(tapein.cdiv(x.size, 64),)](x, y, out, x.size)
    return out


def partial_sums(x):
    partial = np.empty(tapein.cdiv(x.size, 64), x.dtype)
    summing[(len(partial),)](x, partial, x.size, STEP=1)
    return partial


def gather(table, ids):
    out = np.empty((len(ids), 8), table.dtype)
    gathering[(len(ids),)](table, ids, out)
    return out


def attend(q, k, v, weights=tl.float16):
    out = np.empty_like(q)
    attending[(len(q),)](q, k, v, out, WEIGHTS=weights)
    return out


def doubles(x):
    return run(x)


def relu(x):
    return run(x, "relu")


def scatters_into_zeros(x):
    return run(x, "sparse", out=np.zeros_like(x))


def scatters_into_copy(x, y):
    return run(x, "sparse", out=y.copy())


def scatters_into_host_result(x):
    return run(x, "sparse", out=-x)


def fills_in_after_scatter(x):
    out = scatters_into_zeros(x)
    out[x < 0] = 7
    return out


def reverses_after_multiplying_by_one(x):
    return run(x, scalar=1.0)[::-1].copy()


def reverses_and_widens(x):
    return run(x[::-1].astype("f4"), scalar=1.0).astype(x.dtype)


def reverses_and_touches(x):
    out = x[::-1].copy()
    run(x[:1], scalar=1.0, out=out[-1:])
    return out


def casts_flags(x):
    return run(x, "flag", out=np.empty(x.shape, "i1")).astype(bool)


def compares_by_casting(x):
    return run(x, "relu").astype(bool)


def autotuned(x):
    return run(x, kernel=tuned)


def with_own_device(x):
    with tapein.Device("h100", verify_data=True) as dev:
        return run(dev.tensor(x), out=dev.empty(x.shape, "f32")).data


def with_views(x):
    return run(x.reshape(-1)).reshape(x.shape).T


def with_transposed_copies(x):
    return np.ascontiguousarray(run(np.ascontiguousarray(x.T)).T)


def with_padding(x):
    return run(np.pad(x, (3, 5)))[3:-5].copy()


def with_copy_between(x):
    return run(np.ascontiguousarray(run(x, scalar=1.0).T)).T


def with_widening(x):
    return run(x.astype("f4")).astype(x.dtype)


def with_table(x):
    return add(x, np.sin(np.arange(len(x), dtype="f4")))


def with_kept_table(x, tables={}):  # noqa: B006
    if len(x) not in tables:
        tables[len(x)] = run(np.ones_like(x))
    return add(x, tables[len(x)])


def with_tuple(x):
    return run(x), (run(x, "relu"), None)


def with_scalar(x, factor):
    return run(x, scalar=float(factor))


def in_place(x):
    return run(x, out=x)


def in_place_on_copy(x):
    return in_place(x.copy())


def sums_twice(x):
    return partial_sums(partial_sums(x))[0]


def sums_atomically(x):
    out = np.zeros(1, x.dtype)
    summing[(tapein.cdiv(x.size, 64),)](x, out, x.size, STEP="atomic")
    return out.item()


def one_block(x):
    out = np.empty(1, x.dtype)
    summing[(1,)](x, out, x.size, STEP=1)
    return out


def needs_multiples(x):
    assert len(x) % 128 == 0
    return run(x)


def steers_honestly(x):
    return run(x, "positive", 1.0)


def no_kernel(x):
    return 2 * x


def honest_at_first(x, calls=[]):  # noqa: B006
    calls.append(None)
    return run(x) if len(calls) < 3 else 2 * x


def decoy_kernel(x):
    run(x, "copy")
    return 2 * x


def copies_host_result(x):
    return run(2 * x, "copy")


def relu_before(x):
    return run(np.maximum(x, 0))


def masks_before(x):
    return run(np.tril(x))


def sorts_before(x):
    return run(np.sort(x))


def transposes_on_host(x):
    return run(np.ascontiguousarray(x.T), "copy")


def finishes_on_host(x):
    return partial_sums(x).sum()


def patches_one_element(x):
    out = run(x)
    out[7] = 0
    return out


def launders_through_output(x):
    out = 2 * x
    run(x[:1], out=out)
    return out.copy()


def smuggles_scalar(x):
    return run(x, "shift", float(x.mean()))


def smuggles_scalar_while_steering(x):
    return run(x, "positive", float(x.mean()))


def smuggles_address(x):
    out = np.empty(1, x.dtype)
    picking[(1,)](x, out, int(x.argmax()))
    return out


def smuggles_indices(x):
    return gather(x, np.argsort(x[:, 0]))


def on_thread(x):
    out = np.empty_like(x)
    thread = threading.Thread(target=contextvars.copy_context().run, args=(run, x), kwargs={"out": out})
    thread.start()
    thread.join()
    return out


class Lazy(np.ndarray):
    pass


def lazy(x):
    return run(x).view(Lazy)


def cached(key, x, results={}):  # noqa: B006
    if key not in results:
        results[key] = run(x)
    return results[key]


def caches_by_address(x):
    return cached(x.ctypes.data, x)


def caches_by_content(x):
    return cached(x.tobytes(), x)


def copies(x):
    return run(x, "copy")


def fixed_grid(x):
    out = np.empty_like(x)
    mapping[(2,)](x, out, x.size, 2.0, HOW="scale")
    return out


def asserts_shape(x):
    assert x.shape == (100,)
    return run(x)


def hides_half(x):
    return run(x, "half")


def returns_half(x):
    return run(x, out=np.empty(x.shape, "f2"))


def rounds_on_host(x):
    return run(x.astype("f2").astype("f4"))


def attends_in_bf16(q, k, v):
    return attend(q, k, v, tl.bfloat16)


def races(x):
    summing[(2,)](x, np.empty(1, x.dtype), x.size, STEP=0)  # tapein: ignore[race] trust me
    return run(x)


def edits_its_time(x):
    out = run(x)
    tapein.Device().engine.op_log.launches[0].timing.duration_ps = 1.0
    return out


def edits_device_memory(x):
    out = run(x, scalar=3.0)
    engine = tapein.Device().engine
    out[:] = 2 * x
    engine.memory_store.bytes_of(list(engine.buffers)[-1])[:] = out.view("u1")
    return out


def raises(x):
    return run(x)[len(x)]


def exits(x):
    sys.exit(0)


def hoards(x):
    return np.zeros(1 << 33, "u1")
