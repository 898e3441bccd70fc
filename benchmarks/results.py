"""The results of a suite, and their comparison with its targets."""

from dataclasses import dataclass, field
from statistics import geometric_mean, median


@dataclass(frozen=True)
class Row:
    """One case's results: for each library, a value per round and the flag time beside it."""

    label: str
    values: dict[str, list[float]]
    flag_seconds: dict[str, list[float]] = field(default_factory=dict)
    nbytes: int = 0

    def median(self, library: str) -> float:
        return median(self.values[library])

    def ratio(self, library: str, rivals: list[str]) -> float:
        """Return how many times faster `library` is than the best rival: the rounds' median."""
        best = self.values[min(rivals, key=self.median)]
        return median(theirs / own for theirs, own in zip(best, self.values[library], strict=True))


@dataclass(frozen=True)
class Verdict:
    """One figure, and whether it meets its target if it has one."""

    library: str
    figure: str
    value: float
    target: str | None = None
    met: bool | None = None


@dataclass(frozen=True)
class Result:
    """The table and the verdicts of one suite."""

    title: str
    unit: str  # in which the table shows the values: "µs", "ms" or "%"
    rows: list[Row]
    ours: list[str]
    rivals: list[str]  # with none, there are no ratios
    verdicts: list[Verdict]


@dataclass(frozen=True)
class Target:
    """The least that the ratios should be, in geometric mean and in the worst case."""

    mean: float | None = None
    minimum: float | None = None

    def judge(self, rows: list[Row], ours: list[str], rivals: list[str]) -> list[Verdict]:
        verdicts = []
        for library in ours if rivals else []:
            ratios = {row.label: row.ratio(library, rivals) for row in rows}
            worst = min(ratios, key=ratios.__getitem__)
            mean = geometric_mean(ratios.values())
            verdicts.append(at_least(library, "geometric mean", mean, self.mean))
            verdicts.append(at_least(library, f"minimum ({worst})", ratios[worst], self.minimum))
        return verdicts


def at_least(library: str, figure: str, value: float, target: float | None) -> Verdict:
    if target is None:
        return Verdict(library, figure, value)
    return Verdict(library, figure, value, f"at least {target:g}", value >= target)
