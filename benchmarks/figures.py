"""What a run gives back."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    name: str
    title: str
    unit: str
    lower_is_better: bool = False
    rivals: tuple[str, ...] = ()
    """The metrics from which the peers' best is taken, where that is not just this one."""
    of_valkey: bool = False
    """Whether it is read from Valkey, and so says nothing of a system with another store."""

    @property
    def compared_with(self) -> tuple[str, ...]:
        return self.rivals or (self.name,)


@dataclass(frozen=True)
class Figure:
    """One number from a scenario."""

    label: str
    value: float
    unit: str


def rounded(value: float) -> str:
    """Three significant digits, which is more than two runs agree on."""
    value = float(f"{value:.3g}")
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
