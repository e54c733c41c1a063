"""Finding a kernel's line by the comment at its end, so that tests hold no line numbers."""

import inspect


def line_of(kernel, mark):
    lines, first = inspect.getsourcelines(kernel.fn)
    (found,) = [first + i for i, text in enumerate(lines) if text.rstrip().endswith(f"# {mark}")]
    return found
