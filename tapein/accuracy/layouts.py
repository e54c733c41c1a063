"""The kinds of table that are known by their columns, and how a row of each becomes a run of a bench."""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hw_models.chip import Chip
from sim_engine.base.dtypes import as_dtype
from sim_engine.base.errors import InputError

Cells = Mapping[str, str]
Parameters = Mapping[str, Any]
_FOUR_BITS = ("mxfp4", "nvfp4", "fp4", "int4")


@dataclass(frozen=True)
class TableLayout:
    bench: str
    columns: tuple[str, ...]  # a table that has all of these is of this kind
    renamed: Mapping[str, str] = field(default_factory=dict)  # columns that the bench calls otherwise
    chip: str = ""  # for rows that name none
    unsupported: Callable[[Cells], str] = lambda cells: ""  # why the bench cannot run a row
    implied: Callable[[Parameters, str], Parameters] = lambda values, timer: {}  # what a row leaves unsaid
    translated: Callable[[Cells], Cells] = lambda cells: cells  # into the bench's own words
    timer: Callable[[Cells], str] = lambda cells: "none"  # of a row that names none
    kind: Callable[[Cells], str] = lambda cells: cells.get("phase", "")  # rows of one are scored together
    work: Callable[[Parameters], tuple[float, float]] | None = None  # the problem's flops and bytes


def _itemsize(values: Parameters) -> int:
    return as_dtype(values.get("dtype") or "bf16").itemsize


def _weight_bytes(values: Parameters) -> float:
    quantize = values.get("quantize")
    return 0.5 if quantize in _FOUR_BITS else 1 if quantize else _itemsize(values)


def _gemm_work(values: Parameters) -> tuple[float, float]:
    m, n, k = values["m"], values["n"], values["k"]
    return 2 * m * n * k, (m * k + m * n) * _itemsize(values) + k * n * _weight_bytes(values)


def _moe_work(values: Parameters) -> tuple[float, float]:
    pairs, expert_weights = values["tokens"] * values["top_k"], 3 * values["dim"] * values["hidden"]
    weight_bytes = min(pairs, values["experts"]) * expert_weights * _weight_bytes(values)
    return 2 * pairs * expert_weights, weight_bytes + 2 * values["tokens"] * values["dim"] * _itemsize(values)


def _mla_work(values: Parameters) -> tuple[float, float]:
    heads, keys, latent = values["heads"], values["seq_kv"], values["latent_dim"]
    width = latent + values["rope_dim"]
    elements = keys * width + heads * (width + latent)
    return 2 * values["batch"] * heads * keys * (width + latent), values["batch"] * elements * _itemsize(
        values
    )


def _is_dtype(name: str) -> bool:
    try:
        return bool(as_dtype(name))
    except InputError:
        return False


def _format_as_parameter(cells: Cells) -> Cells:
    """A table's `format` is a dtype, or what the bench calls `quantize`."""
    name = cells.get("format", "").lower()
    given = {"dtype" if _is_dtype(name) else "quantize": name} if name else {}
    return {key: cell for key, cell in cells.items() if key != "format"} | given


def _nvidias_timer(timer: str) -> Callable[[Cells], str]:
    """Their tables name a `source`, or else a `format`."""
    return lambda cells: (
        timer if cells.get("source", "").lower().startswith("aic-") or "format" in cells else "none"
    )


def _lacking(*packages: str) -> str:
    missing = [name.replace("_", "-") for name in packages if importlib.util.find_spec(name) is None]
    return f"they need a package. Install it with: pip install {' '.join(missing)}" if missing else ""


def _as_linear_layer(values: Parameters, timer: str) -> Parameters:
    return {"transpose_b": True} if timer == "graph" else {}


def _as_served(values: Parameters, timer: str) -> Parameters:
    """In a table, `seq_kv` counts the new tokens too. A serving engine's call also writes those into the cache."""
    earlier = (values["seq_kv"] or values["seq_q"]) - values["seq_q"]
    offset = {"q_offset": earlier} if values["causal"] and earlier > 0 else {}
    return offset | ({"append": True} if timer == "replay" else {})


def _attention_work(values: Parameters) -> tuple[float, float]:
    heads, seq_q, seq_kv = values["heads"], values["seq_q"], values["seq_kv"] or values["seq_q"]
    width = values["head_dim"] + (values["val_dim"] or values["head_dim"])
    pairs = seq_q * seq_kv
    if values["causal"]:
        pairs = sum(min(max(query + values["q_offset"] + 1, 0), seq_kv) for query in range(seq_q))
    tokens = heads * seq_q + (values["kv_heads"] or heads) * seq_kv
    return 2 * values["batch"] * heads * pairs * width, values["batch"] * tokens * width * _itemsize(values)


def _not_one_stream(cells: Cells) -> str:
    one = cells.get("streams", "1") in ("1", "1.0") and cells.get("pattern", "").lower() != "gather"
    return "" if one else "the stream bench makes one stream at a fixed pitch"


LAYOUTS = (
    TableLayout(
        "gemm",
        ("m", "n", "k"),
        implied=_as_linear_layer,
        translated=_format_as_parameter,
        timer=_nvidias_timer("graph"),
        kind=lambda cells: "" if _is_dtype(cells.get("format", "")) else cells.get("format", ""),
        work=_gemm_work,
    ),
    TableLayout(
        "attention",
        ("heads", "seq_q"),
        implied=_as_served,
        timer=_nvidias_timer("replay"),
        work=_attention_work,
    ),
    TableLayout(
        "moe",
        ("tokens", "dim", "hidden", "experts", "top_k"),
        implied=lambda values, timer: {"balanced": True} if timer == "graph" else {},
        translated=_format_as_parameter,
        timer=_nvidias_timer("graph"),
        work=_moe_work,
    ),
    TableLayout(
        "mla_decode",
        ("batch", "heads", "seq_kv"),
        timer=lambda cells: "none" if "bench" in cells else "replay",
        work=_mla_work,
    ),
    TableLayout(
        "stream",
        ("run_bytes", "total_bytes"),
        chip="hbm2-probe",
        unsupported=_not_one_stream,
        work=lambda values: (0, values["total_bytes"]),
    ),
    TableLayout("allreduce", ("devices", "bytes"), renamed={"bytes": "nbytes"}),
    TableLayout(
        "layer",
        ("workload", "provider", "size"),
        renamed={"pass": "direction"},
        unsupported=lambda cells: _lacking(
            "torch", *["liger_kernel"] * (cells.get("provider", "").lower() == "liger")
        ),
        timer=lambda cells: "do_bench",
    ),
    TableLayout(
        "torch_model",
        ("model", "mode", "tokens"),
        unsupported=lambda cells: _lacking("torch", "transformers"),
    ),
)
LAYOUT_OF_BENCH = {layout.bench: layout for layout in LAYOUTS}


def plain_roofline_ns(bench: str, values: Parameters, chip: Chip) -> float | None:
    """The problem's flops at the peak rate, or its bytes at the peak bandwidth. None if they are not known."""
    layout = LAYOUT_OF_BENCH.get(bench)
    if layout is None or layout.work is None:
        return None
    flops, nbytes = layout.work(values)
    format = values.get("quantize") or as_dtype(values.get("dtype") or "bf16").name
    peak = chip.matrix_flops_per_ns("f8e4m3" if format.startswith("fp8") else format) / chip.matrix.sustained
    return max(flops / peak, nbytes / chip.hbm.bandwidth_gb_s)
