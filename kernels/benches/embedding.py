"""The `embedding` bench."""

import tapein
from tapein import Device, FloatName, Size

from ..embedding import embedding as launch


@tapein.bench
def embedding(
    dev: Device, tokens: Size = 2048, vocab: Size = 32000, dim: Size = 1024, dtype: FloatName = "bf16"
) -> None:
    """The rows of a table at random token ids."""
    table, ids = (
        dev.random((vocab, dim), dtype, name="table"),
        dev.random(tokens, "i32", 0, vocab, name="ids"),
    )
    dev.expect(launch(table, ids), lambda: table.numpy()[ids.numpy()], rtol=0, atol=0)
