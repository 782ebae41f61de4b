"""`jcomposer preview`: examples as the model gets them."""

import os
from typing import Annotated

import typer

import jcomposer

from ..utils.errors import one_line
from .flags import load_config
from .parameters import ConfigName, Datadir, Flags, Methods, Overrides

__all__ = ["preview"]


def preview(
    config: ConfigName,
    overrides: Overrides = None,
    rows: Annotated[int | None, typer.Option(metavar="N", help="How many to show: 32 images, or else 4.")] = None,
    held_out: Annotated[bool, typer.Option("--held-out", help="Show val_dataset in place of train_dataset.")] = False,
    out: Annotated[
        str | None, typer.Option("-o", "--out", metavar="OUT.png", help="The sheet of images. By default preview.png.")
    ] = None,
    methods: Methods = None,
    datadir: Datadir = None,
    flags: Flags = None,
) -> None:
    """Show examples as the model gets them, with counts of the data. It trains nothing."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # so that it takes no memory from a run on the GPU
    shown = jcomposer.preview(load_config(config, overrides, methods, datadir, flags), rows=rows, held_out=held_out)
    print(shown)
    if shown.sheet or out:
        shown.save(out := out or "preview.png")
        print(one_line(f"Wrote {out}, which shows {len(shown.examples)} images as the model gets them."))
