"""`jcomposer compare`: which changes reach a job's quality in less time."""

import json
import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..utils.errors import JComposerError, printable
from .flags import load_config
from .parameters import AsJson, ConfigName, Datadir, Flags, Metric, Overrides

__all__ = ["compare"]


def compare(
    config: ConfigName,
    overrides: Overrides = None,
    methods: Annotated[
        list[str] | None, typer.Option(metavar="NAME...", help="The methods to try. By default, the config's own.")
    ] = None,
    each: Annotated[bool, typer.Option("--each", help="Also try each of them alone.")] = False,
    leave_out: Annotated[bool, typer.Option("--leave-out", help="Also try leaving out each one.")] = False,
    variant: Annotated[
        list[str] | None, typer.Option(metavar="'NAME KEY=VALUE ...'", help="Methods and overrides to try together.")
    ] = None,
    grid: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Values to try, in all combinations.")
    ] = None,
    against: Annotated[list[str] | None, typer.Option(metavar="CONFIG", help="Another config to try.")] = None,
    seeds: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="Seeds for each variant.")] = 3,
    lengths: Annotated[
        str, typer.Option(metavar="A,B", help="Run lengths, as fractions of the full run.")
    ] = "0.5,0.75,1",
    metric: Metric = None,
    target: Annotated[float | None, typer.Option(help="The quality to reach, in place of the baseline's.")] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="The folder for the results. By default runs/compare-<config>.")
    ] = None,
    index: Annotated[int | None, typer.Option(min=0, metavar="I", help="Run only this trial, for a job array.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the trials by index, and run none.")] = False,
    restart: Annotated[bool, typer.Option("--restart", help="Run finished trials again.")] = False,
    datadir: Datadir = None,
    as_json: AsJson = False,
    flags: Flags = None,
) -> None:
    """Find which methods and settings reach a config's quality sooner. Repeat the command to resume it."""
    import jax

    from ..compare import Study, Variant, describe, plan_trials, plan_variants, quality_key, summary
    from ..compare.study import check_metric
    from ..compare.variants import keys_of, shown
    from ..config import parse_override
    from ..config.kinds import name_of
    from ..report.page import check_page
    from ..storage.credentials import redact
    from ..utils.validation import expand_path

    if target is not None and not math.isfinite(target):
        raise JComposerError("--target must be a finite number.")
    jax.config.update("jax_platforms", "cpu")  # the devices are for the trials
    baseline = load_config(config, overrides, None, datadir, flags)
    others = [Variant(Path(name).stem, load_config(name, overrides, None, datadir, flags)) for name in against or ()]
    variants = plan_variants(
        baseline,
        methods=methods or (),
        each=each,
        leave_out=leave_out,
        given=variant or (),
        grid=grid or (),
        others=others,
        overridden=keys_of([*map(parse_override, overrides or ()), *((json.loads(x)[0], None) for x in flags or ())]),
    )
    folder = expand_path(out or f"runs/compare-{baseline.provenance.stem}", "--out")
    trials = plan_trials(variants, _shares(lengths), seeds, folder / "trials")
    if index is not None and index >= len(trials):
        raise JComposerError(f"There are {len(trials)} trials, so --index goes from 0 to {len(trials) - 1}.")
    check_page(folder / "report.html")
    if dry_run:
        if metric:
            check_metric(variants[0].config, metric)
        kept = " and ".join(str(name_of(method)) for method in variants[0].config.methods) or "no methods"
        print(printable(f"The baseline is {redact(config)} with {kept}."), file=sys.stderr)
        print("A trial's length is its fraction of the full run. The trials, by index, are:", file=sys.stderr)
        for at, trial in enumerate(trials):
            print(printable(f"{at}  {trial}{' (done)' if trial.outcome() else ''}"))
        return

    chosen, outcomes = list(enumerate(trials)) if index is None else [(index, trials[index])], []
    for _, trial in chosen if restart else ():
        trial.forget()
    if overrides:  # a --variant without its quotes ends up here
        print(
            printable(f"These overrides apply to the baseline and every variant: {shown(overrides)}"), file=sys.stderr
        )
    if variants[0].overridden & {"run_name", "run_dir"}:
        print("run_name and run_dir are ignored, since each trial has its own folder under --out.", file=sys.stderr)
    for at, trial in chosen:
        if not (outcome := trial.outcome()):
            print(printable(f"[{at + 1}/{len(trials)}] {trial}"), end="", file=sys.stderr, flush=True)
            try:
                outcome = trial.run()
                score = outcome.metrics and outcome.metrics[quality_key(outcome, metric).metric]
                print(f": {f'{score:.4f}' if isinstance(score, float) else 'diverged'}", end="", file=sys.stderr)
                print(f" in {outcome.seconds:.1f}s ({outcome.compiling:.1f}s compiling)", end="", file=sys.stderr)
            finally:
                print(file=sys.stderr)
        outcomes.append(outcome)
    if index is not None:
        return

    study = Study(trials, outcomes, metric, target)
    results = (study.comparison, study.key.metric, study.lengths)
    study.write_report(folder / "report.html")
    length = study.write_winner(folder / "winner.yaml")
    if as_json:
        print(json.dumps(summary(*results) | {"folder": str(folder)}, indent=2))
    else:
        winner = study.comparison.winner
        lead = "No variant is clearly faster. Keep the baseline" if winner == "baseline" else f"The winner is {winner}"
        own, usual = (study.comparison.standings[name].runs.quality.mean(1) for name in (winner, "baseline"))
        scores = (
            f"It scores {own[study.lengths.index(length)]:.4f}, and the full-length baseline scores {usual[-1]:.4f}."
        )
        scores = "" if winner == "baseline" and length == study.lengths[-1] else f"{scores}\n"
        ending = f"{lead}, at length {length:g}.\n{scores}See winner.yaml and report.html in {folder}"
        print(printable(f"{describe(*results)}\n\n{ending}"))


def _shares(lengths: str) -> list[float]:
    try:
        shares = [float(share) for share in lengths.split(",")]
    except ValueError:
        shares = []
    if not shares or not all(0 < share < math.inf for share in shares):
        raise JComposerError(f"Cannot read --lengths {lengths}. Give numbers above 0, such as 0.25,0.5,1.")
    return shares
