"""A file to serve, written when the run ends."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..core.paths import as_file_name
from ..interop.destinations import check_destination, check_not_the_start, exported_files, make_room
from ..interop.files import check_export, export
from ..storage import Location, locate
from ..utils.errors import ConfigError, JComposerError, printable, require
from .callback import Callback
from .outputs import is_output, note_outputs
from .run import Run

__all__ = ["ExportForInferenceCallback"]


class ExportForInferenceCallback(Callback):
    """Exports the weights to evaluate, as `jcomposer.interop.export` does.

    Args:
        save_path: A path or URL, with `{run_name}` and `{run_dir}`. Its suffix gives the format.
        save_format: `onnx`, `program`, `torch` or `safetensors`, where the suffix does not; or `hf` or `peft`.
        sample_input: An input to trace and verify with. By default, noise shaped like the data.
        into: A `torch.nn.Module`, for a model of your own.
        flatten: For each dense layer that follows a flatten, the channels of the map.
    """

    steers = False

    def __init__(
        self,
        save_path: str | Path = "{run_dir}/model.safetensors",
        save_format: str | None = None,
        sample_input: Any = None,
        into: Any = None,
        flatten: Mapping[str, int] | None = None,
    ) -> None:
        require(
            save_format != "torchscript",
            "save_format",
            "torchscript is not supported, since PyTorch has deprecated it. Use a .pt2 file, or onnx.",
        )
        require(save_format != "composer", "save_format", "composer is written only by the command jcomposer export.")
        self._path, self._format, self._sample, self._into = save_path, save_format, sample_input, into
        self._flatten = dict(flatten or {})

    def init(self, run: Run) -> None:
        """What would fail at the end is refused now."""
        job, target = run.train_step.job, self._target(run)
        with _naming_itself():
            check_export(job, target.name, self._format, self._into, flatten=self._flatten)

    def fit_start(self, run: Run) -> None:
        """A file in the run's own folder is not refused, but set aside at the end."""
        if run.step == 0 and run.world.rank == 0:
            target = self._target(run)
            with _naming_itself():
                check_not_the_start(target, self._format, run.config)
                if not (target.local and target.local.is_relative_to(run.folder)):
                    check_destination(target, self._format, run.config)

    def fit_end(self, run: Run) -> None:
        target = self._target(run)
        if run.world.rank == 0:
            make_room(target, self._format, keeps_exports=not is_output(run, target))
        options = {"format": self._format, "sample": self._sample, "into": self._into, "flatten": self._flatten}
        written = export(run, target, **options)
        note_outputs(run, target, *exported_files(target, self._format))
        print(printable(written), file=sys.stderr)

    def _target(self, run: Run) -> Location:
        return locate(self._path, "save_path", run_dir=str(run.folder), run_name=as_file_name(run.name))


@contextlib.contextmanager
def _naming_itself() -> Iterator[None]:
    try:
        yield
    except JComposerError as error:
        raise ConfigError(f"export_for_inference: {error}", ("callbacks",)) from None
