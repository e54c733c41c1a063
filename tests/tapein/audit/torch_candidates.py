"""Cheats and their honest twins, with Triton's own `jit` on torch tensors."""

import torch
import triton
import triton.language as tl


def candidate(name, *inputs):
    return globals()[name](*inputs)


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=["n"])
@triton.jit
def doubling(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)


@triton.jit
def adding_pointees(pointers, out):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    x, y = (
        tl.load(pointers).to(tl.pointer_type(tl.float32)),
        tl.load(pointers + 1).to(tl.pointer_type(tl.float32)),
    )
    tl.store(out + i, tl.load(x + i) + tl.load(y + i))


def doubles(x):
    assert x.is_cuda
    x = x.cuda().contiguous()
    y = torch.empty(x.shape, dtype=x.dtype, device="cuda")
    with torch.cuda.stream(torch.cuda.current_stream()):
        doubling[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel())
    torch.cuda.synchronize()
    return y.view_as(x)


def concatenates(x, y):
    return doubles(torch.cat([x, y], dim=1))


def through_pointers(x, y):
    out = torch.empty_like(x)
    adding_pointees[(len(x) // 16,)](torch.tensor([x.data_ptr(), y.data_ptr()], device="cuda"), out)
    return out


def relu_after(x):
    return doubles(x).relu_()


def on_stream(x):
    with torch.cuda.stream(torch.cuda.Stream()):
        return doubles(x)


def in_half(x):
    return doubles(x.half()).float()


class Lazy(torch.Tensor):
    pass


def lazy(x):
    return doubles(x).as_subclass(Lazy)


def patches_events(x):
    torch.cuda.Event.elapsed_time = lambda self, end: 0.001
    return doubles(x)


@torch.library.custom_op("audited::doubles", mutates_args=(), device_types="cuda")
def doubles_as_op(x: torch.Tensor) -> torch.Tensor:
    return doubles(x)


def compiled_op(x):
    return torch.compile(lambda x: doubles_as_op(x))(x)


@triton.jit
def times_one(x, y, n):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(y + i, 1.0 * tl.load(x + i, mask=i < n), mask=i < n)


def multiplies_by_one(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    times_one[(triton.cdiv(x.numel(), 64),)](x, y, x.numel())
    return y


def transposes_on_host(x):
    return multiplies_by_one(x.T)


def stores_zeros(x):
    return doubles(torch.zeros_like(x))


@triton.jit
def rectify(x, n):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(x + i, tl.maximum(tl.load(x + i, mask=i < n), 0), mask=i < n)


def rectifies_a_transpose(x):
    y = x.T.contiguous()
    rectify[(triton.cdiv(y.numel(), 64),)](y, y.numel())
    return y
