"""Finding where a kernel's source ends."""

import runpy

import numpy as np
import pytest

import tapein

BODIES = {
    "comment at the margin": "    a = 1\n# note\n\n    tl.store(out, a * 7)\n",
    "bracket at the margin": "    tl.store(out, (\n7\n)\n)\n",
    "dead string at the margin": "    tl.store(out, 7)\n    if False:\n        '''one\ntwo\n'''\n",
    "dead branch": "    if True:\n        tl.store(out, 7)\n    else:\n        tl.store(out, 1)\n",
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_a_kernel_is_read_whole_however_it_is_laid_out(tmp_path, body):
    head = "import tapein\nimport tapein.language as tl\n@tapein.jit\ndef kernel(\n    out\n):\n"
    # Only a rewritten kernel makes a typed scalar of `one`.
    (tmp_path / "k.py").write_text(head + "    one = 1\n    one.to(tl.int64)\n" + body + "after = 1")
    out = np.zeros(1, np.int32)
    with tapein.Device():
        runpy.run_path(str(tmp_path / "k.py"))["kernel"][(1,)](out)
    assert out[0] == 7
