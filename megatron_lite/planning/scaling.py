"""A scaling law fitted to a ladder's results: loss = E + A / parameters^alpha + B / tokens^beta."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_lite.errors import UserError
from megatron_lite.planning.plots import figure_at
from megatron_lite.recipe.units import format_count

_UNKNOWNS = 5
_EXPONENT_LIMITS = (0.01, 2.0)


class Point(NamedTuple):
    parameters: int
    tokens: int
    loss: float


@dataclass(frozen=True)
class ScalingLaw:
    floor: float
    a: float
    alpha: float
    b: float
    beta: float

    def loss(self, parameters: float, tokens: float) -> float:
        return float(self.floor + self.a / parameters**self.alpha + self.b / tokens**self.beta)

    @property
    def is_degenerate(self) -> bool:
        """Whether a term has vanished, or an exponent has run into a limit of the search."""
        return not (self.a and self.b) or bool(np.isclose([[self.alpha], [self.beta]], _EXPONENT_LIMITS).any())

    def __str__(self) -> str:
        return f"loss = {self.floor:.4g} + {self.a:.4g} / N^{self.alpha:.3f} + {self.b:.4g} / D^{self.beta:.3f}"


def fit_scaling_law(points: Sequence[Point]) -> ScalingLaw:
    """Least squares. For given exponents the problem is linear, so only those two are searched."""
    from scipy.optimize import minimize, nnls

    parameters, tokens, losses = np.array(points, dtype=float).reshape(-1, 3).T
    if len({point[:2] for point in points}) <= _UNKNOWNS or len(set(parameters)) < 3:
        raise UserError(f"a scaling law has {_UNKNOWNS} unknowns. Give at least 6 different runs, of at least 3 sizes.")
    smallest, shortest = parameters.min(), tokens.min()

    def solve(exponents: Sequence[float]) -> tuple[np.ndarray, float]:
        alpha, beta = exponents
        columns = [np.ones(len(points)), (parameters / smallest) ** -alpha, (tokens / shortest) ** -beta]
        coefficients, residual = nnls(np.stack(columns, axis=1), losses)
        return coefficients, residual

    start = min(itertools.product(np.linspace(0.05, 1.5, 30), repeat=2), key=lambda pair: solve(pair)[1])
    alpha, beta = minimize(lambda pair: solve(pair)[1], start, method="Nelder-Mead", bounds=[_EXPONENT_LIMITS] * 2).x
    floor, a, b = solve((alpha, beta))[0]
    return ScalingLaw(*map(float, (floor, a * smallest**alpha, alpha, b * shortest**beta, beta)))


def plot_scaling_law(path: Path, law: ScalingLaw, points: Sequence[Point]) -> None:
    with figure_at(path, height=4.5) as figure:
        axes = figure.subplots()
        for size in sorted({point.parameters for point in points}):
            _, tokens, losses = zip(*(point for point in points if point.parameters == size), strict=True)
            span = np.geomspace(min(tokens) / 1.3, max(tokens) * 2)
            (line,) = axes.plot(span, [law.loss(size, count) for count in span], label=f"N = {format_count(size)}")
            axes.scatter(tokens, losses, color=line.get_color())
        axes.set(xscale="log", xlabel="training tokens (D)", ylabel="held-out loss", title=str(law))
        axes.legend()
