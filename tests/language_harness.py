"""Running short kernels, given as text, on NumPy arrays."""

import itertools
import linecache
import textwrap

import numpy as np

import tapein
import tapein.language as tl
from tapein.language.extra import libdevice

_numbers = itertools.count()


def define(source, jit=tapein.jit, **names):
    """The names that `source` defines. It gets a file name, so that its text can be found again."""
    text, file = textwrap.dedent(source).lstrip("\n") + "\n", f"<kernel {next(_numbers)}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    scope = {"__name__": "generated", "jit": jit, "tl": tl, "libdevice": libdevice, **names}
    exec(compile(text, file, "exec"), scope)
    return scope


def kernel_source(parameters, body):
    """The body begins on line 3."""
    lines = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return f"@jit\ndef kernel({', '.join(parameters)}):\n{lines}"


def launch(body, grid=1, names=None, chip="npu16", overrides=None, **arguments):
    """Runs `body` with a parameter for each argument, constexpr if in capitals, and returns the result."""
    parameters = [f"{name}: tl.constexpr" if name.isupper() else name for name in arguments]
    kernel = define(kernel_source(parameters, body), **(names or {}))["kernel"]
    with tapein.Device(chip, overrides=overrides) as dev:
        kernel[grid](**arguments)
    return dev.result()


def _offsets(shape):
    return tl.arange(0, int(np.prod(shape))).reshape(shape) if shape else 0


def trace(body, names=None, **options):
    """Runs `body`, whose last line is an expression, with each array loaded as a block.

    Returns the expression's values as arrays, with their types as text, and the launch's result.
    """
    *steps, last = textwrap.dedent(body).strip().splitlines()
    arrays = [name for name, value in options.items() if isinstance(value, np.ndarray)]
    shapes, kinds = {name: options[name].shape for name in arrays}, []
    space = np.zeros((4, 4096), np.int64)

    def fetch(pointer, name):
        return tl.load(pointer + _offsets(shapes[name]))

    def keep(pointer, values):
        kinds.clear()
        for row, value in enumerate(values if isinstance(values, tuple) else (values,)):
            block = tl.to_tensor(value)
            kinds.append((block.dtype, block.shape))
            wide = block.to(tl.float64).to(tl.int64, bitcast=True) if block.dtype.is_floating() else block
            tl.store(pointer + row * space.shape[1] + _offsets(block.shape), wide)

    lines = [f"{name} = fetch({name}, '{name}')" for name in arrays] + [*steps, f"keep(space, ({last}))"]
    result = launch(
        "\n".join(lines), names={"fetch": fetch, "keep": keep, **(names or {})}, space=space, **options
    )
    values = [
        row.view("f8" if kind.is_floating() else "u8" if kind is tl.uint64 else "i8")[
            : int(np.prod(shape))
        ].reshape(shape)
        for row, (kind, shape) in zip(space, kinds)
    ]
    return values, [str(kind) for kind, _ in kinds], result


def value(body, **options):
    values = trace(body, **options)[0]
    return values[0] if len(values) == 1 else values


def typed(body, **options):
    """The expression's value as plain Python, and its type."""
    (values,), (kind,), _ = trace(body, **options)
    return values.tolist(), kind


def op_names(result):
    return [
        op.name for launched in result.launches for group in launched.launch.kernel.groups for op in group.ops
    ]
