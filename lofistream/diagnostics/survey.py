"""Spectra, predicted emergence and decay for a whole model, within a budget of time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from lofistream.data.source import Source
from lofistream.diagnostics.emerging.prediction import (
    MOST_CONTRASTS,
    SAMPLE_MAPS,
    SAMPLE_ROWS,
    Prediction,
)
from lofistream.diagnostics.findings import Findings
from lofistream.diagnostics.higher_degrees import Ridges
from lofistream.diagnostics.operators import LayerOperator
from lofistream.diagnostics.spectra import Way, choose_way, spectrum_by
from lofistream.diagnostics.subject import Subject

Work = TypeVar("Work")

_SHARES = {"spectra": 0.55, "emergence": 0.25, "decay": 0.2}  # of the budget
_FEWEST_ROWS = 256
_STEPS, _PROBES = 10, 4  # of a quadrature
_DIRECTIONS, _NOISE_DRAWS = 6, 32
_DEGREE, _RIDGES = 4, 128


@dataclass(frozen=True)
class Survey:
    """By layer. A result that used only some of the rows says so in its attributes."""

    spectra: dict[int, Findings]
    emergence: dict[int, Findings]
    decay: Findings


def survey(subject: Subject, seconds: float | None = None, test: Source | None = None) -> Survey:
    """`seconds` are the planner's, so the same budget always takes the same rows. The decay is of
    any `test` rows: on training rows a fitted layer's is too high."""
    budget = float("inf") if seconds is None else seconds
    with subject.pooled() as pooled:
        operators = [pooled.operator(index) for index in subject.filtering]
        spectra = _spectra(pooled, operators, _SHARES["spectra"] * budget)
        each = _SHARES["emergence"] * budget / max(len(operators), 1)
        few = subject.model.intake.labels.outputs <= MOST_CONTRASTS
        emergence = {
            o.task.index: _emergence(pooled, o, each)
            for o in operators
            if few and o.removed().shape[1] < o.z.width
        }
        unseen = replace(subject, source=test, trained=False) if test else pooled
        with unseen.pooled() as unseen:
            return Survey(spectra, emergence, _decay(unseen, _SHARES["decay"] * budget))


def _spectra(
    subject: Subject, operators: list[LayerOperator], seconds: float
) -> dict[int, Findings]:
    """Only on all the rows are they what the filters saw, which is worth twice the time."""
    total = subject.source.rows

    def planned(rows: int) -> tuple[float, list[tuple[Way, LayerOperator]]]:
        chosen = [o if rows == total else o.on(subject.sample(rows, "rows")) for o in operators]
        ways = [(choose_way(o, "auto", _STEPS, _PROBES, subject.seed), o) for o in chosen]
        return sum(way.seconds for way, _ in ways) / (1 + (rows == total)), ways

    return {o.task.index: spectrum_by(way, o) for way, o in _afforded(planned, total, seconds)}


def _emergence(subject: Subject, operator: LayerOperator, seconds: float) -> Findings:
    found = operator.own_filter or operator.leading(_DIRECTIONS + 2)

    def planned(rows: int) -> tuple[float, Prediction]:
        prediction = Prediction.of(subject, operator, found, _DIRECTIONS, _NOISE_DRAWS, rows)
        return prediction.sketching.seconds, prediction

    most = min(SAMPLE_MAPS if operator.positions else SAMPLE_ROWS, subject.source.rows)
    return _afforded(planned, most, seconds, 1 if operator.positions else 8).run()


def _decay(subject: Subject, seconds: float) -> Findings:
    ridges = Ridges(subject, _DEGREE, _RIDGES)

    def planned(rows: int) -> tuple[float, Source]:
        source = subject.sample(rows, "rows")
        return ridges.seconds(source), source

    return ridges.run(_afforded(planned, subject.source.rows, seconds), subject.trained)


def _afforded(
    planned: Callable[[int], tuple[float, Work]], rows: int, seconds: float, least: int = 1
) -> Work:
    """The work on about as many `rows` as take `seconds`, or on `least` times the fewest."""
    cost, work = planned(rows)
    while cost > seconds and rows > least * _FEWEST_ROWS:
        rows = max(int(rows * min(seconds / cost, 0.75)), least * _FEWEST_ROWS)
        cost, work = planned(rows)
    return work
