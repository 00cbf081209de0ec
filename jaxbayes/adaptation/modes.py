"""Look for modes that the chains have missed, by climbing from starts that lie far out.

A climb costs a few dozen gradients where a chain would take thousands. Most posteriors send the
first few climbs straight back to the chains, and then the search is over.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Vector = Float[np.ndarray, " size"]
LARGEST = 256
"""A mode is weighed by its Hessian, so larger posteriors are not searched."""
_FIRST_CLIMBS = 4
_AFTER_A_RIVAL = 20  # further climbs, after a new mode of about the chains' height or more
_MOST_CLIMBS, _MOST_STEPS, _MOST_GRADIENTS = 40, 100, 3000
_FEW_GRADIENTS = 30
_RADIUS = 2.5  # of the starts, in unconstrained coordinates
_LONGEST_STEP = 1.0  # likewise, unless the chains themselves spread further
_NEGLIGIBLE = 3.0  # nats of mass, so 5%
_VALLEY = 10.0  # nats that chains are not expected to cross


class Peak(NamedTuple):
    """A local maximum, and the log of the mass around it by Laplace's method, up to a constant."""

    point: Vector
    logdensity: float
    log_mass: float


class Search:
    """A search of one density, in the coordinates that the chains' metric whitens."""

    def __init__(
        self,
        value_and_gradient: Callable[[Vector], tuple[float, Vector]],
        root: Float[np.ndarray, "size size"],
        points: Float[np.ndarray, "chains size"],
        levels: Float[np.ndarray, " chains"],
    ) -> None:
        """`root @ root.T` is about the covariance around the chains, which are at `points`."""
        self._density, self._root, self._points, self._levels = (
            value_and_gradient,
            root,
            points,
            levels,
        )
        self._inverse, self.count = np.linalg.inv(root), 0
        self._reach = np.maximum(_LONGEST_STEP, 3 * np.linalg.norm(root, axis=1))

    def _evaluate(self, point: Vector) -> tuple[float, Vector]:
        self.count += 1
        value, gradient = self._density(point)
        gradient = gradient @ self._root
        return (float(value) if np.isfinite(value + gradient.sum()) else -np.inf), gradient

    def _ascent(self, point: Vector) -> Iterator[tuple[Vector, float, bool]]:
        """BFGS: each point, its value, and whether it is the top."""
        value, gradient = self._evaluate(point)
        inverse = np.eye(len(point))
        for number in range(_MOST_STEPS if value > -np.inf else 0):
            direction = inverse @ gradient
            gain = direction @ gradient
            yield point, value, gain < 0.01 and gradient @ gradient < 1
            length = 1 / max(1.0, abs(self._root @ direction / self._reach).max())
            for _ in range(8):
                new = point + self._root @ (length * direction)
                higher, slope = self._evaluate(new)
                if higher > value:
                    break
                length /= 4
            else:
                yield point, value, gain < 1  # Rounding hides what is left to gain.
                return
            step, change = length * direction, gradient - slope
            if (curvature := step @ change) > 0:
                inverse *= curvature / (change @ change) if number == 0 else 1
                # Far out, the curvature falls with each step, so the old values are too high.
                inverse *= np.clip(curvature / (change @ inverse @ change), 1, 4)
                bent = inverse @ change / curvature
                inverse += np.outer(step, step * (1 + change @ bent) / curvature - bent)
                inverse -= np.outer(bent, step)
            else:
                inverse *= 4
            point, value, gradient = new, higher, slope

    def _is_among_the_chains(self, point: Vector, value: float) -> bool:
        size = len(point)
        distances = (((self._points - point) @ self._inverse.T) ** 2).sum(1)
        return bool(((distances < 4 * size + 20) & (value > self._levels - 5 - size)).any())

    def _peak(self, point: Vector, value: float) -> Peak | None:
        gradient, steps = self._evaluate(point)[1], 0.1 * self._root.T
        curvature = np.array([gradient - self._evaluate(point + step)[1] for step in steps]) / 0.1
        values = np.linalg.eigvalsh(np.nan_to_num(curvature + curvature.T) / 2)
        return Peak(point, value, value - np.log(values).sum() / 2) if values.min() > 0 else None

    def _top(self, start: Vector) -> Peak | None:
        tops = ((point, value) for point, value, is_top in self._ascent(start) if is_top)
        return self._peak(*top) if (top := next(tops, None)) else None

    def _are_apart(self, one: Peak, other: Peak) -> bool:
        low = min(one.logdensity, other.logdensity) - _VALLEY
        line = np.linspace(one.point, other.point, 9)[1:-1]
        return abs(one.logdensity - other.logdensity) > _VALLEY or any(
            self._evaluate(point)[0] < low for point in line
        )

    def missed(self, generator: np.random.Generator) -> tuple[Peak, list[Peak]] | None:
        """The heaviest mode that holds no chain and is not negligible, and the chains' own."""
        size, centre = self._points.shape[1], self._points[self._levels.argmax()]
        found, climbs = list[Peak](), _FIRST_CLIMBS
        for number in range(_MOST_CLIMBS):
            if number >= climbs or self.count > _MOST_GRADIENTS:
                break
            if number % 2 == 0:
                offset = _RADIUS * generator.uniform(-1, 1, size)
            before = self.count
            for point, value, is_top in self._ascent(centre + (-1) ** number * offset):
                if self._is_among_the_chains(point, value):
                    break
                if is_top:
                    is_rival = value > self._levels.max() - 20 - 5 * size
                    is_new = all(abs(value - peak.logdensity) > 0.1 for peak in found)
                    if is_rival and is_new and (peak := self._peak(point, value)):
                        found.append(peak)
                        climbs = max(climbs, number + _AFTER_A_RIVAL)
                    elif not is_rival:
                        climbs += 1
                    break
            else:  # A climb that failed at once, as outside the support, does not count.
                climbs += self.count < before + _FEW_GRADIENTS
        own = [peak for point in self._points if found and (peak := self._top(point))]
        if len(own) < len(self._points):
            return None
        least = max(peak.log_mass for peak in own) - _NEGLIGIBLE
        for peak in sorted(found, key=lambda peak: -peak.log_mass):
            if peak.log_mass > least and all(self._are_apart(peak, other) for other in own):
                return peak, own
        return None
