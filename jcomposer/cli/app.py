"""Commands, and how their errors reach the user."""

import atexit
import gc
import io
import json
import os
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

import jcomposer

from ..utils.errors import JComposerError, JComposerWarning, RunError, printable
from ..utils.keys import is_result
from .compare import compare
from .flags import as_typer_reads, load_config
from .launch import LAUNCH_SETTINGS, launch
from .parameters import AllowImports, AsJson, ConfigName, Datadir, Flags, Methods, Overrides, Source
from .prediction import generate, predict
from .preview import preview
from .report import report
from .tune import tune

__all__ = ["main"]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Train Flax models to a given quality in less time, and serve them in PyTorch."""
    if version:
        print(f"jcomposer {jcomposer.__version__}")
        raise typer.Exit


@app.command()
def train(
    config: ConfigName,
    overrides: Overrides = None,
    methods: Methods = None,
    datadir: Datadir = None,
    restart: Annotated[bool, typer.Option("--restart", help="Set an earlier run aside, and start afresh.")] = False,
    flags: Flags = None,
) -> None:
    """Train, or resume an interrupted run.

    Composer's forms work too: -f FILE, --algorithms NAME..., and any key as a flag, such as --optimizer.sgd.lr 0.1.
    """
    loaded = load_config(config, overrides, methods, datadir, flags)
    result = jcomposer.train(loaded, restart=restart)
    if _is_first_process():
        _print_metrics({key: value for key, value in result.metrics.items() if is_result(key)})
        print(printable(f"The run is in {result.run_dir}"))


app.command(context_settings=LAUNCH_SETTINGS)(launch)
app.command()(compare)
app.command()(tune)
app.command()(report)
app.command()(predict)
app.command()(generate)
app.command()(preview)


@app.command()
def plan(
    config: ConfigName,
    overrides: Overrides = None,
    devices: Annotated[int, typer.Option(min=1, max=2048, metavar="N", help="How many devices to plan for.")] = 1,
    devices_per_host: Annotated[int, typer.Option(min=1, metavar="N", help="What `fsdp: host` shards over.")] = 8,
    target: Annotated[
        str | None, typer.Option(metavar="GPU", help="Compile for an h100, h200 or a100. It needs the extra cuda13.")
    ] = None,
    methods: Methods = None,
    datadir: Datadir = None,
    as_json: AsJson = False,
    flags: Flags = None,
) -> None:
    """Show a run's memory, collectives and compiles on N devices, from shapes alone."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA warns of each size that does not fit
    import jax

    from .rendering import render_forecast

    jax.config.update("jax_platforms", "cpu")
    loaded = load_config(config, overrides, methods, datadir, flags)
    figures = jcomposer.plan(loaded, devices, target, devices_per_host=devices_per_host)
    print(json.dumps(figures, indent=2) if as_json else printable(render_forecast(figures)))


@app.command("config")
def show_config(
    config: Annotated[str | None, typer.Argument(metavar="CONFIG", help="A YAML file, or a recipe's name.")] = None,
    overrides: Overrides = None,
    methods: Methods = None,
    datadir: Datadir = None,
    as_json: AsJson = False,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema of configs, for an editor.")] = False,
    flags: Flags = None,
) -> None:
    """Print a config as a run would have it: native, checked, and with every default. It reads no data."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    from ..config.json_schema import json_schema
    from ..config.resolve import resolve
    from ..config.text import dump_yaml

    if schema == (config is not None):
        raise JComposerError("Give either a config or --schema.")
    shown = resolve(load_config(config, overrides, methods, datadir, flags)).written if config else json_schema()
    print(json.dumps(shown, indent=2) if as_json or schema else dump_yaml(shown).rstrip("\n"))


@app.command()
def inspect(
    run: Source,
    verify: Annotated[bool, typer.Option(help="Read every file, and compare it with its checksum.")] = True,
    as_json: AsJson = False,
) -> None:
    """Show what a checkpoint holds, and whether it is intact. Exits with 1 if one is damaged."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    from ..checkpoint.summary import summarize
    from .rendering import render_summary

    summary = summarize(run, verify=verify)
    print(json.dumps(summary, indent=2) if as_json else printable(render_summary(summary)))
    raise typer.Exit(int(summary["sound"] is False))


@app.command("eval")
def evaluate(
    run: Source,
    overrides: Overrides = None,
    datadir: Datadir = None,
    as_json: AsJson = False,
    allow_imports: AllowImports = False,
) -> None:
    """Evaluate a checkpoint on its run's val_dataset or another, or a model from the hub."""
    from ..config import parse_override
    from ..loggers.metrics_log import finite_or_none
    from ..trainer.inference import evaluate_with

    changes = [*map(parse_override, overrides or []), *[("datadir", datadir)] * bool(datadir)]
    results = evaluate_with(run, changes, allow_imports=allow_imports)
    if not _is_first_process():
        return
    if as_json:
        print(json.dumps(finite_or_none(results), indent=2))
    else:
        _print_metrics(results)


@app.command()
def export(
    run: Source,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A .pt, .safetensors, .pt2 or .onnx file, or a folder.")],
    format: Annotated[str | None, typer.Option(help="`hf` or `peft`, for a folder; or `composer`.")] = None,
    tokenizer: Annotated[str | None, typer.Option(metavar="NAME", help="For a folder, in place of the run's.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="The trained weights, in place of their average.")] = False,
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16.")] = None,
    into: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="Your PyTorch module, or what builds it, to verify with.")
    ] = None,
    rename: Annotated[list[str] | None, typer.Option(metavar="REGEX=TEXT", help="Changes PyTorch's names.")] = None,
    flatten: Annotated[
        list[str] | None,
        typer.Option(metavar="LAYER=CHANNELS", help="A linear layer whose input is a flattened image."),
    ] = None,
    unflatten: Annotated[
        list[str] | None,
        typer.Option(metavar="LAYER=CHANNELS", help="A linear layer whose output is reshaped to an image."),
    ] = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Variables to copy as they are.")] = None,
    verify: Annotated[bool, typer.Option(help="Compare both sides' outputs.")] = True,
    allow_imports: AllowImports = False,
) -> None:
    """Write a checkpoint's weights for PyTorch, and verify them. Exits with 1 on a mismatch."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # so that it takes no memory from a run on the GPU
    import jcomposer

    from ..utils.components import Registry

    written = jcomposer.interop.export(
        run,
        out,
        format=format,
        tokenizer=tokenizer,
        raw=raw,
        dtype=dtype,
        into=into and Registry("PyTorch module", {}).build(into),
        verify=verify,
        allow_imports=allow_imports,
        rename=_pairs("--rename", rename, ".*"),
        flatten={layer: int(channels) for layer, channels in _pairs("--flatten", flatten, r"[1-9]\d*").items()},
        unflatten={layer: int(channels) for layer, channels in _pairs("--unflatten", unflatten, r"[1-9]\d*").items()},
        keep=keep or (),
    )
    print(printable(written))


@app.command("list")
def list_components(
    kind: Annotated[str | None, typer.Argument(help="Such as methods, models or recipes. By default, all.")] = None,
    as_json: AsJson = False,
) -> None:
    """List what a config can name."""
    from .catalogue import catalogue, render

    entries = catalogue(kind)
    print(json.dumps(entries[kind] if kind else entries, indent=2) if as_json else render(entries, detailed=bool(kind)))


def main(args: Sequence[str] | None = None) -> None:
    """Exits with 0 for a finished job, 2 for bad input, 1 for a run that failed, 128 + a signal."""
    # Imports and tracing make many objects that last, which each collection would walk.
    gc.set_threshold(50_000, 20, 100)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # or a name that its encoding lacks would fail a finished job
        sys.stdout.reconfigure(errors="backslashreplace")
    words = [word.removesuffix("\r") for word in (sys.argv[1:] if args is None else args)]  # a script saved on Windows
    with warnings.catch_warnings():
        default = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *details: Any) -> None:
            if issubclass(category, JComposerWarning):
                print(printable(f"Warning: {message}"), file=sys.stderr)
            else:
                default(message, category, *details)

        warnings.showwarning = show  # type: ignore[assignment]
        try:
            app(as_typer_reads(words, _options()), prog_name="jcomposer")
        except JComposerError as error:
            from ..storage.credentials import redact

            print(printable(f"Error: {redact(str(error))}"), file=sys.stderr)
            sys.exit(1 if isinstance(error, RunError) else 2)


def _options() -> dict[str, list[str]]:
    commands = typer.main.get_group(app).commands
    return {name: [flag for each in command.params for flag in each.opts] for name, command in commands.items()}


def _pairs(flag: str, given: list[str] | None, value: str) -> dict[str, str]:
    found = {pair: re.fullmatch(f"(.+)=({value})", pair) for pair in given or ()}
    if wrong := next((pair for pair, parts in found.items() if not parts), None):
        raise JComposerError(f"Cannot read {flag} {wrong}. See jcomposer export --help for its form.")
    return {parts[1]: parts[2] for parts in found.values() if parts}


def _is_first_process() -> bool:
    import jax

    return jax.process_index() == 0


def _print_metrics(metrics: Mapping[str, float]) -> None:
    width = max(map(len, metrics), default=0)
    for key, value in metrics.items():
        print(printable(f"{key:<{width}}  {value:.4f}"))
