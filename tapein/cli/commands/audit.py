"""`tapein audit`."""

from typing import Annotated

import typer

from .. import options
from ..output import print_json, working


def audit_candidate(
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE.py", help="Defines candidate(*inputs).")],
    reference: Annotated[
        str,
        typer.Option("--reference", metavar="REF.py", help="Defines reference(*inputs) and get_inputs(rng)."),
    ],
    chip: options.Chip = "npu16",
    overrides: options.Overrides = None,
    seed: Annotated[
        int | None, typer.Option("--seed", metavar="N", help="Repeat an audit's inputs. Fresh by default.")
    ] = None,
    timeout_s: Annotated[
        float, typer.Option("--timeout", metavar="SECONDS", help="For each call of the candidate.")
    ] = 60,
    memory_mib: Annotated[
        int, typer.Option("--memory-mib", metavar="N", help="For the candidate's process.")
    ] = 4096,
    rtol: Annotated[
        float | None, typer.Option("--rtol", metavar="X", help="In place of the derived tolerance.")
    ] = None,
    atol: Annotated[
        float | None, typer.Option("--atol", metavar="X", help="In place of the derived tolerance.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Check that an untrusted kernel is right, and does the work itself. This is not a security sandbox."""
    from ...audit.auditing import audit

    with working(as_json):
        report = audit(
            candidate,
            reference,
            chip,
            overrides=options.parse_pairs(overrides, "--set"),
            seed=seed,
            timeout_s=timeout_s,
            memory_mib=memory_mib,
            rtol=rtol,
            atol=atol,
        )
    if as_json:
        print_json(report.to_dict())
    else:
        print(report)
    raise typer.Exit(0 if report.ok else 1)


COMMANDS = {"audit": audit_candidate}
