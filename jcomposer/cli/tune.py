"""`jcomposer tune`: the fastest recipe for a job."""

import dataclasses
import json
import textwrap
from typing import Annotated, Any

import typer

import jcomposer

from ..utils.errors import printable
from .flags import load_config
from .parameters import AsJson, ConfigName, Datadir, Flags, Methods, Metric, Overrides

__all__ = ["tune"]


def tune(
    config: ConfigName,
    budget: Annotated[str, typer.Option(metavar="TIME", help="For the whole search, such as 20m: ten runs or more.")],
    overrides: Overrides = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="The folder for the results. By default runs/tune-<config>.")
    ] = None,
    goal: Annotated[
        str, typer.Option(metavar="time|quality", help="The job's quality sooner, or a better one in its time.")
    ] = "time",
    metric: Metric = None,
    space: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUES", help="A value to pin, a list a,b or a span low..high.")
    ] = None,
    only_space: Annotated[bool, typer.Option("--only-space", help="Change nothing but what --space names.")] = False,
    also_try: Annotated[list[str] | None, typer.Option(metavar="METHOD", help="A further method to try.")] = None,
    held_out: Annotated[
        str | None, typer.Option(metavar="DATASET", help="Data to choose on, in place of a part of train_dataset.")
    ] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Set an earlier search aside, and start afresh.")] = False,
    methods: Methods = None,
    datadir: Datadir = None,
    as_json: AsJson = False,
    flags: Flags = None,
) -> None:
    """Find the recipe that reaches a config's quality soonest. Repeat the command to resume it."""
    import jax

    from ..config import parse_override
    from ..utils.validation import plain

    def read(value: str) -> Any:
        return parse_override(f"value={value}")[1]

    jax.config.update("jax_platforms", "cpu")  # the devices are for the trials
    tuned = jcomposer.tune(
        load_config(config, overrides, methods, datadir, flags),
        budget=budget,
        out=out,
        goal=goal,  # type: ignore[arg-type]
        metric=metric,
        space=space or (),
        only_space=only_space,
        also_try=[read(each) for each in also_try or ()],
        held_out=held_out and read(held_out),
        restart=restart,
    )
    if as_json:
        names = (field.name for field in dataclasses.fields(tuned) if field.repr)
        print(json.dumps({name: plain(getattr(tuned, name)) for name in names}, indent=2))
        return
    print(printable(textwrap.fill(tuned.summary, 79)))
    print(printable(f"See tuned.yaml and report.html in {tuned.folder}"))
    if tuned.best_run:
        print(printable(f"The run that did best on the held-out examples is {tuned.best_run}"))
