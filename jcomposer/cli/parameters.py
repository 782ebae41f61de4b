"""The arguments and options that several commands take."""

from typing import Annotated

import typer

from .flags import FLAG

__all__ = ["AllowImports", "AsJson", "ConfigName", "Datadir", "Flags", "Methods", "Metric", "Overrides", "Source"]

Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY.PATH=VALUE]...", help="Changes to the config.")]
Source = Annotated[str, typer.Argument(metavar="RUN_OR_CHECKPOINT", help="A run's folder, a checkpoint, or its URL.")]
ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a recipe's name.")]
Methods = Annotated[list[str] | None, typer.Option(metavar="NAME...", help="Use exactly these methods.")]
Metric = Annotated[
    str | None, typer.Option(metavar="KEY", help="The measure of quality. By default accuracy, or else the loss.")
]
Datadir = Annotated[str | None, typer.Option(metavar="DIR", help="Where the data sets are.")]
Flags = Annotated[list[str] | None, typer.Option(FLAG, hidden=True)]
AllowImports = Annotated[
    bool, typer.Option("--allow-imports", help="Import the module:attribute names in the checkpoint.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
