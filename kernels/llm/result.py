"""What a language model's run found, as JSON and as text."""

import re
from dataclasses import dataclass, field
from typing import Any

from tapein.documents import shown
from tapein.reports.error_range import basis_of
from tapein.reports.steps import (
    ModelResult,
    StepResult,
    format_bytes,
    format_joules,
    format_ns,
    format_steps,
    grouped,
    plural,
)
from tapein.reports.summary import Summary
from tapein.reports.verdict import clock_rows

from .generation import Generated
from .graph import Attention, Experts, LatentAttention
from .layout import Layout, Memory, describe_memory

NS_PER_MS = 1e6
_MAX_FINDINGS = 20


def phase_ns(steps: list[StepResult], phase: str) -> float:
    return sum(step.time_ns for step in steps if step.phase == phase)


def format_rate(rate: float) -> str:
    return f"{rate:,.{1 if rate >= 10 else 3}f}"


@dataclass(repr=False)
class DecoderResult(ModelResult):
    """What a batch and a load have in common."""

    layout: Layout
    capacity_bytes: int
    notes: list[str]

    @property
    def chips(self) -> int:
        return self.layout.parallel.chips

    @property
    def memory(self) -> Memory:
        return self.layout.memory

    @property
    def operators(self) -> list[StepResult]:
        """The steps of each phase, added up over the layers."""
        return grouped(self.steps, lambda step: re.sub(r"^layer\d+\.", "", step.name))

    @property
    def dtypes(self) -> dict[str, str]:
        layout, model = self.layout, self.layout.model
        products = (x for x in model.nodes if x.matrices and x.scope in model.layer_counts)
        weights = {layout.format(x).name for x in products if model.step_name(x) != "router" and x.size > 1}
        caches = {layout.cache_dtype(x) for x in model.nodes if isinstance(x, Attention | LatentAttention)}
        return {
            "activations": layout.dtype,
            "weights": "+".join(sorted(weights)),
            "kv_cache": "+".join(sorted(caches)) or "none",
        }

    @property
    def layer_windows(self) -> list[int | None]:
        """For each layer, the most keys that a query sees. None is no limit."""
        model = self.layout.model
        windows = {x.scope: x.window or x.chunk for x in model.nodes if isinstance(x, Attention)}
        return [windows.get(layer) for layer in model.traced_as]

    def to_dict(self) -> dict[str, Any]:
        layout, memory = self.layout, self.memory
        return {
            "model": {key: getattr(layout.model, key) for key in ("family", "layers", "parameters")}
            | {"weights_bytes": layout.weights_bytes},
            **vars(layout.parallel),
            "dtypes": self.dtypes,
            "memory": {
                **{f"{key}_bytes": nbytes for key, nbytes in memory._asdict().items()},
                "needed_bytes": sum(memory),
                "capacity_bytes": self.capacity_bytes,
            },
            "layer_windows": self.layer_windows,
            "notes": self.notes,
            "operators": [step.to_dict() for step in self.operators],
        } | super().to_dict()

    @property
    def _title(self) -> str:
        about, count = self.result.about, f"{self.chips} x " if self.chips > 1 else ""
        return f"{about['bench']} on {count}{about['chip']['name']}"

    @property
    def _findings(self) -> list[str]:
        findings = self.result.findings[:_MAX_FINDINGS]
        return ["\n".join(map(str, findings))] if findings else []

    def _model_rows(self, token_energy_j: float, has_values: bool = False) -> list[tuple[str, str]]:
        layout, model, about, dtypes = self.layout, self.layout.model, self.result.about, self.dtypes
        labels, plan = self.result.statistics.labels, f"; plan {layout.plan.file}" if layout.plan.file else ""
        low, high = (x / self.result.time_ns for x in self.result.time_range_ns)
        spread = f"{low:.2f} to {high:.2f} times a step's time, four times in five"
        rows = [("range", f"{spread}; {basis_of(self.result.chip).words}")]
        rows += [("layout", str(layout.parallel))] if layout.parallel.chips > 1 else []
        rows += [
            (
                "dtypes",
                f"activations {dtypes['activations']}, weights {dtypes['weights']}, KV cache {dtypes['kv_cache']}{plan}",
            ),
            (
                "SRAM" if "sram" in labels else labels["hbm"],
                f"{describe_memory(self.memory)} of {format_bytes(self.capacity_bytes)} a chip",
            ),
            (
                "energy",
                f"an estimated {format_joules(token_energy_j)} for each new token, at {self.result.power_w:.4g} W"
                f"{' in all,' if self.chips > 1 else ''} and {self.area_mm2:.4g} mm2{' a chip' if self.chips > 1 else ''}",
            ),
        ]
        rows += clock_rows(self.result)
        if unused := about["precision"]["unused"]:
            rows.append(("unused", f"in the plan: {', '.join(unused)}"))
        if windows := [x for x in self.layer_windows if x]:
            rows.append(("window", f"{max(windows):,} tokens, in {len(windows)} of {model.layers} layers"))
        if not has_values:
            choices = " and expert choices" if any(isinstance(x, Experts) for x in model.nodes) else ""
            chips = f", on {len(layout.shards)} of {self.chips} chips" if self.chips > 1 else ""
            rows.append(("assumed", f"token ids{choices} are seeded, not computed; no weights were read"))
            rows.append(("simulated", f"{len(model.layer_counts)} of {model.layers} layers{chips}"))
        if about["tuning"] is not None:
            faster = sum(search["best_ns"] < search["default_ns"] for search in about["tuning"])
            rows.append(("tuned", f"{faster} of {plural(len(about['tuning']), 'search')} found faster tiles"))
        return rows


@dataclass(repr=False)
class LanguageResult(DecoderResult):
    """Of one batch, whose sequences start and end together."""

    batch: int  # of all the replicas
    sampled_lengths: list[int] = field(default_factory=list)  # empty if every decode step was simulated
    generated: Generated | None = None
    prompt: str | None = None
    text: str | None = None  # that of the new tokens
    baseline: tuple[str, float] | None = None  # a wider dtype, and the nanoseconds that the job takes in it

    @property
    def ttft_ms(self) -> float:
        """Until every sequence has its first token."""
        return phase_ns(self.steps, "prefill") / NS_PER_MS

    @property
    def tpot_ms(self) -> float | None:
        """The mean for each later token, if there is one."""
        later = self.layout.job.new_tokens - 1
        return phase_ns(self.steps, "decode") / later / NS_PER_MS if later else None

    @property
    def tokens_per_s(self) -> float:
        """Of the whole batch, while decoding."""
        return self.batch * 1000 / (self.tpot_ms or self.ttft_ms)

    @property
    def output_tokens_per_s(self) -> float:
        """What the job delivers: its new tokens over its whole time, prefill included."""
        return self.batch * self.layout.job.new_tokens * 1e9 / self.time_ns

    @property
    def tokens_per_s_per_chip(self) -> float:
        return self.output_tokens_per_s / self.chips

    @property
    def tokens_per_s_per_user(self) -> float | None:
        return 1000 / self.tpot_ms if self.tpot_ms else None

    @property
    def token_energy_j(self) -> float:
        """The whole job's, prompts included, for each new token. Unlike the total, it compares batch sizes."""
        return self.energy_j / (self.batch * self.layout.job.new_tokens)

    @property
    def token_ids(self) -> list[int] | None:
        """The first sequence's new tokens."""
        return self.generated.ids[0, self.layout.job.prompt_tokens :].tolist() if self.generated else None

    @property
    def accuracy(self) -> dict[str, Any] | None:
        if self.generated is None:
            return None
        figures: dict[str, Any] = self.generated.agreement.to_dict() | {"tolerance": self.generated.tolerance}
        if self.baseline:
            dtype, time_ns = self.baseline
            figures |= {
                "baseline_dtype": dtype,
                "baseline_ns": time_ns,
                "time_saved": 1 - self.time_ns / time_ns,
            }
        return figures

    def to_dict(self) -> dict[str, Any]:
        job, rates = (
            self.layout.job,
            ("output_tokens_per_s", "tokens_per_s_per_chip", "tokens_per_s_per_user"),
        )
        keys = "ttft_ms", "tpot_ms", "tokens_per_s", *rates, "token_energy_j", "batch", "sampled_lengths"
        document = job._asdict() | {key: getattr(self, key) for key in keys}
        if self.generated:
            document |= {
                "token_ids": self.token_ids,
                "text": self.text,
                "prompt_token_ids": self.generated.ids[0, : job.prompt_tokens].tolist(),
                "batch_token_ids": self.generated.ids[:, job.prompt_tokens :].tolist(),
                "accuracy": self.accuracy,
            }
        return document | super().to_dict()

    def _summary(self) -> Summary:
        job, first = self.layout.job, format_ns(self.ttft_ms * NS_PER_MS)
        if self.tpot_ms:
            headline = (
                f"{format_rate(self.output_tokens_per_s)} tokens/s over the whole job; "
                f"the first in {first}, then {format_ns(self.tpot_ms * NS_PER_MS)} a token"
            )
        else:
            rate = self.batch * job.prompt_tokens * 1000 / self.ttft_ms
            headline = (
                f"the first token in {first}; prefill only, of {format_rate(rate)} prompt tokens a second"
            )
        sizes = f"batch {self.batch}, {plural(job.prompt_tokens, 'prompt token')} and {job.new_tokens:,} new"
        rows = [*self._value_rows(), ("job", f"{sizes}: {format_ns(self.time_ns)} in all")]
        rows += self._model_rows(self.token_energy_j, self.generated is not None)
        if lengths := self.sampled_lengths:
            sample = f"{len(lengths)} lengths from {lengths[0]:,} to {lengths[-1]:,}"
            rows.append(
                ("sampled", f"decode attention at {sample}; --every-token runs all {job.new_tokens - 1:,}")
            )
        parts = self._findings
        for phase, title, runs in (("prefill", "prefill", 1), ("decode", "each token", job.new_tokens - 1)):
            if runs:
                parts.append(format_steps([x for x in self.operators if x.phase == phase], title, runs))
        return Summary(f"{self._title}: {headline}", [*rows, *(("note", note) for note in self.notes)], parts)

    def _value_rows(self) -> list[tuple[str, str]]:
        if self.generated is None or (accuracy := self.accuracy) is None:
            return []
        rows = [("prompt", shown(self.prompt))] if self.prompt is not None else []
        rows += (
            [("text", shown(self.text, 1 << 20))]
            if self.text is not None
            else [("tokens", str(self.token_ids))]
        )
        failed = [check for check in self.result.checks if not check.passed]
        if failed:
            rows.append(
                (
                    "verified",
                    f"FAILED for {len(failed)} of {len(self.result.checks)} passes, first {failed[0]}",
                )
            )
        else:
            within = f"to within {self.generated.tolerance:.2g}"
            within += ", which in such narrow dtypes proves little" * self.generated.is_loose
            rows.append(("verified", f"yes, every token's logits match those of transformers {within}"))
        figures = (
            f"logits differ from float32's by {accuracy['rms_logit_error']:.3g} (rms), at most "
            f"{accuracy['max_logit_error']:.3g}; top-1 agreement {accuracy['top1_agreement']:.0%}"
        )
        if self.baseline:
            saved = accuracy["time_saved"]
            figures += (
                f"; {abs(saved):.0%} {'less' if saved >= 0 else 'more'} time than plain {self.baseline[0]}"
            )
        return [*rows, ("accuracy", figures)]
