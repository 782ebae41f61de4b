"""A classifier's confusion matrix and its worst mistakes."""

import base64
import io
import json
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from .media import thumbnail
from .parts import Figure, Gallery, Part, Table, plotly_text

__all__ = ["Mistakes", "read_mistakes"]

_LONGEST_NAME = 24


@dataclass(frozen=True)
class Mistakes:
    """Those of one evaluator's latest pass.

    Attributes:
        classes: How many were labels or predictions. The matrix has those of the `names`.
        matrix: Counts by label and prediction. A last column has the predictions of all other classes.
        worst: Each one's place, label, predicted class and confidence in it, and its text or its image as WebP.
    """

    evaluator: str
    step: int
    rows: int
    wrong: int
    classes: int
    names: list[str]
    matrix: np.ndarray
    worst: list[dict[str, Any]]

    def parts(self) -> list[Part]:
        text = f"{self.wrong:,} of {self.rows:,} examples are wrong."
        if len(self.names) < self.classes:
            text += f" Of {self.classes:,} classes, these are the {len(self.names)} in the commonest confusions."
        worst = ["The worst mistakes, by how unlikely the model found the label:", self._worst()] if self.worst else []
        return [text, *([self._confusion()] if self.names else []), *worst]

    def _confusion(self) -> Figure:
        """Shaded by the share of each label's examples, so that a rare class shows as well as a common one."""
        names = [*self.names, "any other"][: len(self.names) + bool(self.matrix[:, -1].any())]
        counts = self.matrix[:, : len(names)]
        shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
        hovers = [
            [
                plotly_text(f"{count:,} of {row.sum():,} {label}: predicted as {name}")
                for name, count in zip(names, row, strict=True)
            ]
            for label, row in zip(self.names, counts, strict=True)
        ]
        heatmap = {
            "type": "heatmap",
            "z": (np.where(np.eye(*counts.shape), 1, -1) * np.sqrt(shares)).round(3).tolist(),
            "zmin": -1,
            "zmax": 1,
            "colorscale": [[0, "#e0705f"], [0.5, "#fafbfc"], [1, "#6a9fdd"]],
            "showscale": False,
            "xgap": 1,
            "ygap": 1,
            "text": [[f"{count:,}" if count else "" for count in row] for row in counts],
            "texttemplate": "%{text}",
            "textfont": {"color": "#1d2530"},
            "hovertext": hovers,
            "hoverinfo": "text",
        }

        def axis(title: str, count: int) -> dict[str, Any]:
            short = [
                name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}\N{HORIZONTAL ELLIPSIS}"
                for name in names
            ]
            ticks = {"tickvals": list(range(count)), "ticktext": list(map(plotly_text, short[:count])), "ticks": ""}
            return ticks | {"title": {"text": title}, "automargin": True, "showgrid": False, "fixedrange": True}

        layout = {
            "height": 150 + max(26 * len(counts), min(60 * len(counts), 300)),
            "xaxis": axis("predicted", len(names))
            | {"tickangle": "auto", "constrain": "domain", "constraintoward": "left"},
            "yaxis": axis("label", len(counts))
            | {"autorange": "reversed", "scaleanchor": "x", "scaleratio": 0.6, "constrain": "domain"},
        }
        return Figure([heatmap], layout)

    def _worst(self) -> Part:
        if pictured := [each for each in self.worst if "image" in each]:
            form = "{label}\nas {predicted} ({confidence:.0%})\n{place}"
            return Gallery({form.format(**each): each["image"] for each in pictured})
        rows = [
            [str(number), each["label"], f"{each['predicted']} ({each['confidence']:.0%})", each["text"], each["place"]]
            for number, each in enumerate(self.worst, 1)
        ]
        return Table(["", "Label", "Predicted", "Example", "Place"], rows, prose=True)


def read_mistakes(text: bytes) -> list[Mistakes]:
    return [
        Mistakes(
            evaluator,
            **{key: int(each[key]) for key in ("step", "rows", "wrong", "classes")},
            names=list(map(str, each["names"])),
            matrix=np.array(each["matrix"], int).reshape(len(each["names"]), len(each["names"]) + 1),
            worst=_read_worst(each["worst"]),
        )
        for evaluator, each in json.loads(text).items()
    ]


def _read_worst(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Their places lose the folder that they share."""
    shared = os.path.commonprefix([str(each["place"]) for each in entries]).rfind("/") + 1  # noqa: RUF071
    return [
        {key: str(each.get(key, "")) for key in ("label", "predicted", "text")}
        | {"place": str(each["place"])[shared:], "confidence": float(each["confidence"])}
        | ({"image": thumbnail(io.BytesIO(base64.b64decode(each["image"])))} if "image" in each else {})
        for each in entries
    ]
