"""Medians with their spread, as Markdown tables and as the chart in the docs."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path


class Samples:
    def __init__(self) -> None:
        self.values: dict[tuple[str, ...], list[float]] = defaultdict(list)

    def add(self, *key: str, **measures: float) -> None:
        print("  ", *key, {name: round(value, 2) for name, value in measures.items()}, flush=True)
        for name, value in measures.items():
            self.values[(*key, name)].append(value)

    def median(self, *key: str) -> float:
        return statistics.median(self.values[key])

    def cell(self, *key: str) -> str:
        def short(value: float) -> str:
            return f"{value:.0f}" if value >= 100 else f"{value:.1f}"

        values = self.values[key]
        spread = f" ({short(min(values))} to {short(max(values))})" * (len(values) > 1)
        return short(self.median(*key)) + spread


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for row in (head, ["---"] * len(head), *rows):
        print("|", " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in row), "|")
    print(flush=True)


def chart(samples: Samples, models: Sequence[str], contenders: Sequence[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 2.3), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(models), sharey=True), models, strict=True):
        medians = [samples.median(model, each, "ms") for each in contenders]
        bars = axes.barh(contenders, medians, color=["#2a78d6", *["#aab0b8"] * 3])
        axes.bar_label(bars, [f"{each:.3g}" for each in medians], padding=3)
        axes.set(title=model, xticks=[], xlim=(0, 1.25 * max(medians)), ylim=(3.6, -0.6))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Milliseconds a step, on two cores (less is better)")
    figure.savefig(path, dpi=110)
