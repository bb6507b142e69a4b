"""What `train` and `evaluate` return, and the files that they write for it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxcovid.data import manifest
from jaxcovid.data.dataset import Dataset
from jaxcovid.evaluation import score_files, summary
from jaxcovid.inference.model import Model
from jaxcovid.models.variable_files import NOTICE
from jaxcovid.report.pictures import Case
from jaxcovid.runtime import storage, threads
from jaxcovid.settings.recipes import to_toml

WORST_ERRORS = 8
EXPLAINED = 8


class Metrics(dict[str, Any]):
    """The content of `metrics.json`. Its keys can be read as attributes too."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]

    def __repr__(self) -> str:
        return f"Metrics(accuracy={self['accuracy']:.4f}, images={self['images']}, ...)"


@dataclass(frozen=True)
class Scored:
    """A model's scores on some rows of a data set."""

    model: Model
    dataset: Dataset
    rows: np.ndarray
    outcome: summary.Outcome

    def metrics(self) -> Metrics:
        result = Metrics(summary.summarise(self.outcome, self.model.recipe.seed))
        for name, described in self.model.fuser.describe().items():
            result["rules"][name] |= described
        sources = self.dataset.column("source")[self.rows]
        if any(sources):
            result["by_source"] = summary.by_source(self.outcome, sources)
        patients = self.dataset.column("patient")[self.rows]
        result["patients_known"] = bool(all(patients))
        result["warnings"] = self.dataset.warnings
        result["notice"] = NOTICE
        return result

    @contextlib.contextmanager
    def writing(self, folder: Path) -> Iterator[Metrics]:
        """Yields the metrics, to add to, and then writes them, the predictions and the report."""
        # Grad-CAM runs beside all the rest.
        with threads.in_background(lambda _: self._cases()) as cases:
            metrics = self.metrics()
            yield metrics
            self._write_tables(folder, metrics)
            from jaxcovid.report import figures, page

            charts = list(figures.charts(metrics, self.outcome))
            page.write_report(folder, metrics, charts, cases.result(), to_toml(self.model.recipe))

    def _write_tables(self, folder: Path, metrics: Metrics) -> None:
        outcome = self.outcome
        assert outcome.probabilities is not None
        called = {"prediction": np.array(outcome.task.names(outcome.predicted), object)}
        called |= score_files.ties(self.dataset, self.rows)
        score_files.write_scores(
            folder / "predictions.csv", self.dataset, self.rows, called, outcome.probabilities
        )
        manifest.write_left_out(
            folder / "left_out.csv", [*self.dataset.unreadable, *self.dataset.left_out]
        )
        storage.write_json(folder / "metrics.json", metrics)

    def _cases(self) -> list[Case]:
        outcome, paths = self.outcome, self.dataset.column("path")[self.rows]
        assert outcome.probabilities is not None
        confidence, wrong = outcome.probabilities.max(1), outcome.predicted != outcome.labels
        errors = [row for row in np.argsort(-confidence, kind="stable") if wrong[row]]
        shown = np.array([*_typical(outcome), *errors[:WORST_ERRORS]], int)
        images = self.dataset.fetch(self.rows[shown])
        maps = self.model.maps(lambda rows: images[rows], outcome.predicted[shown], once=True)
        return [
            Case(
                Path(paths[row]).name,
                outcome.classes[outcome.labels[row]],
                outcome.classes[outcome.predicted[row]],
                float(confidence[row]),
                pixels,
                own,
            )
            for row, (_, pixels, own) in zip(shown, maps, strict=True)
        ]


def _typical(outcome: summary.Outcome) -> list[int]:
    """Right answers of each class, drawn at random so that the maps are not picked to look good."""
    right = np.random.default_rng(0).permutation(
        np.flatnonzero(outcome.predicted == outcome.labels)
    )
    each = max(EXPLAINED // len(outcome.classes), 1)
    by_class = (
        right[outcome.labels[right] == label][:each] for label in range(len(outcome.classes))
    )
    return [int(row) for rows in by_class for row in rows][:EXPLAINED]
