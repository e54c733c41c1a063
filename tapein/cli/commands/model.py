"""`tapein model`."""

from functools import partial
from typing import Annotated, Any

import typer

from .. import options
from ..output import finish, working
from ..views import NO_VIEWS, Views, with_views


def _language(flag: str, metavar: str | None, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel="Language models")


def _graph(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel="ONNX files and PyTorch modules")


@with_views
def run_model(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="llama3-8b, llama3-70b, mixtral-8x7b or gpt3-175b; a Hugging Face name, folder or "
            "config.json; FILE.onnx; or FILE.py:NAME, a function that returns a PyTorch module and its inputs.",
        ),
    ],
    chip: options.Chip = "npu16",
    overrides: options.Overrides = None,
    dtype: Annotated[
        str | None, typer.Option("--dtype", metavar="DTYPE", help="Of activations and weights, such as f16.")
    ] = None,
    precision: options.Precision = None,
    verify_data: options.VerifyData = False,
    tp: Annotated[int | None, _language("--tp", "N", "Chips that share each layer. Default 1.")] = None,
    batch: Annotated[int | None, _language("--batch", "N", "Sequences at once. Default 1.")] = None,
    prompt: Annotated[str | None, _language("--prompt", "TEXT", "The text to continue.")] = None,
    prompt_tokens: Annotated[
        int | None, _language("--prompt-tokens", "N", "The length of a seeded prompt.")
    ] = None,
    new_tokens: Annotated[int | None, _language("--new-tokens", "N", "Tokens to generate.")] = None,
    weights: Annotated[
        str | None, _language("--weights", "DTYPE", "Of the layers' matrices, such as fp8 or int4.")
    ] = None,
    kv_dtype: Annotated[str | None, _language("--kv-dtype", "DTYPE", "Of the KV cache, such as fp8.")] = None,
    every_token: Annotated[
        bool, _language("--every-token", None, "Simulate each decode step, and not a sample of lengths.")
    ] = False,
    input_shapes: Annotated[
        list[str] | None, _graph("--input-shape", "NAME=1x3x224x224", "Fix an input's dynamic dimensions.")
    ] = None,
    inputs: Annotated[
        list[str] | None, _graph("--input", "NAME=FILE.npy", "An input's values, in place of seeded ones.")
    ] = None,
    rules: options.Rules = None,
    tune: options.Tune = False,
    seed: options.Seed = 0,
    no_sanitize: options.NoSanitize = False,
    fail_on: options.FailOn = None,
    as_json: options.Json = False,
    views: Views = NO_VIEWS,
) -> None:
    """Time a whole model on a chip: a language model, an ONNX file or a PyTorch module."""
    from ...runtime import models

    with working(as_json):
        job = partial(
            models.model,
            model,
            chip=chip,
            verify_data=verify_data,
            overrides=options.parse_pairs(overrides, "--set"),
            dtype=dtype,
            precision=precision,
            tp=tp,
            batch=batch,
            prompt=prompt,
            prompt_tokens=prompt_tokens,
            new_tokens=new_tokens,
            weights=weights,
            kv_dtype=kv_dtype,
            every_token=every_token or None,
            input_shape=options.parse_pairs(input_shapes, "--input-shape") or None,
            input=options.parse_pairs(inputs, "--input") or None,
            rules=rules,
            tune=tune,
            seed=seed,
            sanitize=not no_sanitize,
            fail_on=fail_on or (),
            keep_launches=views.need_launches,
        )
        found = job()
        shown = views.show(found, job)
    finish(found, as_json, shown)


COMMANDS = {"model": run_model}
