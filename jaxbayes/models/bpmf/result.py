"""A fitted model of ratings, and what to do with it."""

import dataclasses
import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import storage
from jaxbayes.core.keys import host_generator
from jaxbayes.core.storage import PathLike
from jaxbayes.models.bpmf.ratings import as_columns
from jaxbayes.models.common import drawing, ids, running
from jaxbayes.results.problems import Problem
from jaxbayes.target.inputs import whole_number

_VERSION = 1
_CHUNK = 2**15


class Prediction(NamedTuple):
    """The posterior predictive distribution of new ratings, noise included."""

    mean: np.ndarray
    std: np.ndarray

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The ends of a central interval, from a normal with this mean and sd."""
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, but it is {level!r}.")
        reach = NormalDist().inv_cdf(0.5 + level / 2) * self.std
        return self.mean - reach, self.mean + reach


class Recommendation(NamedTuple):
    """Items, best first, with their predicted ratings."""

    items: np.ndarray
    mean: np.ndarray
    std: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Posterior draws. Factors rotate freely, so only predictions are averaged."""

    users: np.ndarray
    """The id of each row of `draws["users"]`."""
    items: np.ndarray
    draws: dict[str, np.ndarray]
    """`users`, `items` and `noise_precision`, and the `means` and `precisions` of both
    populations. They lead with (chains, draws), and describe (rating − offset) / scale."""
    offset: float
    scale: float
    rated: np.ndarray
    """(ratings, 2): the rows of each rating's user and item."""
    problems: list[Problem]

    def __repr__(self) -> str:
        chains, draws, _, size = self.draws["users"].shape
        return (
            f"bpmf.Fit({len(self.users)} users, {len(self.items)} items, rank {size - 1}, "
            f"{chains} × {draws} draws, noise sd {self.noise_std:.3g})"
        )

    @property
    def noise_std(self) -> float:
        """The posterior mean of a rating's standard deviation about its expected value."""
        return float(self.scale * (self.draws["noise_precision"] ** -0.5).mean())

    def predict(self, users: Any, items: Any) -> Prediction:
        """Predict a new rating for each (user, item); the two broadcast against each other.

        An id that the fit has not seen is answered from the population, with a wider sd.
        """
        user_rows = ids.look_up(self.users, ids.as_ids(users, "users"), "users")
        item_rows = ids.look_up(self.items, ids.as_ids(items, "items"), "items")
        try:
            rows = np.stack(np.broadcast_arrays(user_rows, item_rows))
        except ValueError:
            raise ValueError(
                f"users has shape {user_rows.shape} and items {item_rows.shape}. Give one of each "
                "for every rating, or a single user or item."
            ) from None
        flat = rows.reshape(2, -1)
        parts = [
            self._moments(flat[:, i : i + _CHUNK]) for i in range(0, flat.shape[1] or 1, _CHUNK)
        ]
        return Prediction(*np.concatenate(parts, 1).reshape(rows.shape))

    def recommend(
        self, user: Any, count: int = 10, *, include_rated: bool = False
    ) -> Recommendation:
        """The `count` items of highest predicted rating for one user."""
        if np.ndim(user):
            raise ValueError("recommend takes one user. Call it once for each.")
        mean, std = self.predict(user, self.items)
        order = np.argsort(-mean, kind="stable")
        if not include_rated:
            row = ids.look_up(self.users, ids.as_ids(user, "user"), "user")
            order = order[~np.isin(order, self.rated[self.rated[:, 0] == row, 1])]
        order = order[: whole_number("count", count)]
        return Recommendation(self.items[order], mean[order], std[order])

    def fold_in(self, key: jax.Array, users: Any, items: Any, ratings: Any) -> "Fit":
        """A fit that also knows these new users, without a refit.

        Each is drawn from its conditional given each stored draw of the items, which stay as they
        are. Ratings of items that the fit has not seen are left out.
        """
        users, items, values = as_columns(users, items, ratings)
        if (known := ids.look_up(self.users, users, "users") >= 0).any():
            raise ValueError(
                f"User {users[known].tolist()[0]!r} is already in the fit. Give all of that user's "
                "ratings under a new id, or fit again."
            )
        (users, user_rows), item_rows = ids.encode(users), ids.look_up(self.items, items, "items")
        if not (usable := item_rows >= 0).any():
            raise ValueError("The fit knows none of these items, so the ratings tell it nothing.")
        pairs = np.stack([user_rows, item_rows], 1)[usable]
        values = (values[usable] - self.offset) / self.scale
        order = np.argsort(pairs[:, 0], kind="stable")
        groups = np.split(order, np.searchsorted(pairs[order, 0], np.arange(1, len(users))))
        generator = host_generator(key)
        new = np.stack([self._new_user(generator, pairs[g, 1], values[g]) for g in groups], 2)
        pairs[:, 0] += len(self.users)
        return dataclasses.replace(
            self,
            users=ids.join(self.users, users),
            draws=self.draws | {"users": np.concatenate([self.draws["users"], new], 2)},
            rated=np.concatenate([self.rated, pairs]),
        )

    def plot(self, users: Any, items: Any, ratings: Any) -> Any:
        """A Matplotlib figure of the means' and the intervals' calibration on held-out ratings."""
        users, items, values = as_columns(users, items, ratings)
        prediction = self.predict(users, items)
        figure, (left, right) = drawing.subplots(1, 2, figsize=(9, 4.3))
        bins = np.array_split(np.argsort(prediction.mean), min(20, max(1, len(values) // 20)))
        predicted = [prediction.mean[members].mean() for members in bins]
        errors = [2 * values[members].std() / len(members) ** 0.5 for members in bins]
        left.errorbar(predicted, [values[members].mean() for members in bins], errors, fmt="o")
        error = np.sqrt(np.mean((values - prediction.mean) ** 2))
        left.set(xlabel="predicted rating", ylabel="mean actual rating, ± 2 standard errors")
        left.set_title(f"Means: RMSE {error:.3g}")
        levels = np.arange(5, 100, 5) / 100
        covered = [
            ((a <= values) & (values <= b)).mean() for a, b in map(prediction.interval, levels)
        ]
        right.plot(levels, covered, "o")
        right.set(xlabel="probability of the interval", ylabel="share of ratings inside it")
        right.set_title(f"Intervals: 90% ones cover {covered[-2]:.1%}")
        for panel, point in ((left, predicted[0]), (right, 0)):
            panel.axline((point, point), slope=1, color="grey", linewidth=1, zorder=0)
        return figure

    def save(self, path: PathLike) -> None:
        """Write the fit atomically. `jaxbayes.load` reads it."""
        running.save(self, path, "bpmf", _VERSION)

    def _moments(self, rows: np.ndarray) -> np.ndarray:
        """The mean and the sd for rows of (users, items), where −1 is an unseen id."""
        unseen = [np.flatnonzero(side < 0) for side in rows]
        both = np.flatnonzero((rows < 0).all(0))
        precision = self.draws["noise_precision"]
        total, squares = np.zeros((2, rows.shape[1]))
        all_covariances = np.linalg.inv(self.draws["precisions"].astype(float))
        for draw in np.ndindex(precision.shape):
            sides = [
                self.draws[name][draw].take(rows[s], 0) for s, name in enumerate(("users", "items"))
            ]
            for side, vectors in enumerate(sides):
                vectors[unseen[side]] = self.draws["means"][draw][side]
            users, items = sides
            mean = users[:, 0] + items[:, 0] + np.einsum("nk,nk->n", users[:, 1:], items[:, 1:])
            total += mean
            squares += np.square(mean, dtype=float)
            # An unseen vector is integrated out: the rating is linear in it.
            covariances = all_covariances[draw]
            for side, covariance in enumerate(covariances):
                features = sides[1 - side][unseen[side]]
                features[:, 0] = 1
                squares[unseen[side]] += (features @ covariance * features).sum(1)
            squares[both] += (covariances[0, 1:, 1:] * covariances[1, 1:, 1:]).sum()
        mean = total / precision.size
        variance = np.maximum(squares / precision.size - mean**2, 0) + (1 / precision).mean()
        return np.stack([self.offset + self.scale * mean, self.scale * np.sqrt(variance)])

    def _new_user(
        self, generator: np.random.Generator, items: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        features = self.draws["items"][:, :, items].astype(float)
        targets = values[:, None] - features[..., :1]
        features[..., 0] = 1
        prior = self.draws["precisions"][:, :, 0].astype(float)
        weighted = self.draws["noise_precision"][..., None, None] * features.swapaxes(2, 3)
        precision = prior + weighted @ features
        information = prior @ self.draws["means"][:, :, 0, :, None] + weighted @ targets
        information += np.linalg.cholesky(precision) @ generator.standard_normal(information.shape)
        return np.linalg.solve(precision, information)[..., 0].astype(self.draws["users"].dtype)


def _check_stored(fit: Fit) -> None:
    arrays = [
        (fit.draws["users"], "chains draws users factors"),
        (fit.draws["items"], "chains draws items factors"),
        (fit.draws["noise_precision"], "chains draws"),
        *((fit.draws[name], "chains draws ...") for name in ("means", "precisions")),
        (fit.rated, "ratings sides"),
    ]
    sizes = storage.require_axes(arrays)
    running.require_ids(fit.users, sizes["users"], fit.rated[:, 0])
    running.require_ids(fit.items, sizes["items"], fit.rated[:, 1])
    if not (math.isfinite(fit.offset) and 0 < fit.scale < math.inf):
        raise ValueError("its ratings have no units")


def load(path: PathLike) -> Fit:
    """Read what `Fit.save` wrote."""
    return running.load(Fit, _check_stored, path, "bpmf", _VERSION)
