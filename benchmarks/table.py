"""Figures, and how they stand against the targets."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Verdict:
    what: str
    value: float | None
    """None if noise left no ratio to take."""
    unit: str
    target: str
    met: bool


@dataclass
class Table:
    """The samples of one row of the benchmark, by contender and metric. A metric's name ends in its unit."""

    title: str
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    verdicts: list[Verdict] = field(default_factory=list)
    unsafe: list[str] = field(default_factory=list)
    """The peers whose checkpoint came out wrong when training went on at once."""

    def add(self, who: str, metric: str, value: float) -> None:
        self.samples.setdefault(who, {}).setdefault(metric, []).append(value)

    def merge(self, other: "Table") -> None:
        self.unsafe += other.unsafe
        for who, metrics in other.samples.items():
            for metric, values in metrics.items():
                self.samples.setdefault(who, {}).setdefault(metric, []).extend(values)

    def median(self, who: str, metric: str) -> float:
        return statistics.median(self.samples[who][metric])

    def beats(self, metric: str, peers: Iterable[str], by: float, who: str = "ckptd") -> None:
        """The target that `who` is `by` times better than the best of `peers`."""
        best, peer = min((self.median(peer, metric), peer) for peer in peers if metric in self.samples.get(peer, ()))
        ours = self.median(who, metric)
        ratio = best / ours if ours > 0 and best > 0 else None
        met = best > 0 and ours * by <= best
        self.verdicts.append(Verdict(f"{metric}: {peer} / {who}", ratio, "x", f"at least {by:g}x", met))

    def within(self, metric: str, limit: str, factor: float, who: str = "ckptd") -> None:
        """The target that `who` takes at most `factor` times what `limit` does."""
        self.at_most(f"{metric}: {who} / {limit}", self.median(who, metric) / self.median(limit, metric), factor, "x")

    def at_most(self, what: str, value: float, bound: float, unit: str) -> None:
        self.verdicts.append(Verdict(what, value, unit, f"at most {bound:g}{unit}", value <= bound))

    def at_least(self, what: str, value: float, bound: float, unit: str) -> None:
        self.verdicts.append(Verdict(what, value, unit, f"at least {bound:g}{unit}", value >= bound))

    def render(self) -> str:
        """Markdown."""
        metrics = list(dict.fromkeys(metric for own in self.samples.values() for metric in own))
        figures = [
            [who, *(_number(self.median(who, metric)) if metric in own else "" for metric in metrics)]
            for who, own in self.samples.items()
        ]
        verdicts = [
            [v.what, "n/a" if v.value is None else _number(v.value) + v.unit, v.target, "met" if v.met else "MISSED"]
            for v in self.verdicts
        ]
        blocks = [f"## {self.title}", _grid(["", *metrics], figures), _grid(["", "measured", "target", ""], verdicts)]
        blocks += [f"{name} is no yardstick for blocked time: training changed its checkpoint." for name in self.unsafe]
        return "\n\n".join(block for block in blocks if block) + "\n"


def _number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def _grid(header: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
