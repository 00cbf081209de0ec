"""Put the effects that the search has found into stages.

With several groups of effects and an intercept, the data fix only sums. So the effects of one scale
form a block with a basis of its own, and the fixed effects follow the blocks. That costs as much as
a dense metric. Effects that are too many for it, or that have local scales, come last, each alone.
"""

import numpy as np

from jaxbayes.adaptation.hierarchy import search
from jaxbayes.adaptation.hierarchy.coordinates import Coordinates, Scaling, Stage
from jaxbayes.adaptation.hierarchy.probes import Indices, Probes, Term, Vector, moved
from jaxbayes.adaptation.hierarchy.search import Link
from jaxbayes.core.backend import float_dtype
from jaxbayes.target import Layout

_MOST_BLOCKS = 6  # Each one adds to the time of compiling.
_MOST_IN_BLOCKS = 256
_MOST_IN_A_SERIES = 1024  # Effects that depend on one another have no cheaper form.
_MOST_MEANS = 128  # coordinates in the means of the effects that are placed alone
_MOST_SLOPES = 2**20


def plan(probes: Probes, start: Vector) -> Coordinates | None:
    """Neutral coordinates for the hierarchy near `start`, if there is one."""
    links = search.links(probes, start)
    if not links:
        return None
    scales = np.unique(np.concatenate([link.term.scaling.parents.ravel() for link in links]))
    terms = [term.only(~np.isin(term.rows, scales)) for term in _terms(links, len(start))]
    terms = _with_noise([term for term in terms if len(term.rows)])
    blocks, alone, means = _sorted(probes, terms, start + probes.offsets(len(start)) / 2)
    if not blocks and not alone:
        return None

    free, stages = np.ones(len(start), bool), list[tuple[Indices, Term | None, bool]]()
    for term in _in_order(blocks, len(start)):
        stages.append((term.rows[free[term.rows]], term, not free[term.rows].all()))
        free[term.rows] = False
    is_mean = np.isin(np.arange(len(start)), list(means))
    fixed = probes.is_real & free
    for link in links:
        fixed[link.reached] = False
    fixed[scales] = False
    last = _pooled(alone, free & ~is_mean) if alone else None
    if fixed.sum() > min(_MOST_IN_BLOCKS, _MOST_SLOPES // (len(last.rows) + 1 if last else 1)):
        fixed[:] = False
    stages.append((np.flatnonzero(fixed | (is_mean & free)), None, False))
    if last:
        stages.append((last.rows, last, bool(means)))
    return _blank(probes, [stage for stage in stages if len(stage[0])], last)


def _sorted(
    probes: Probes, terms: list[Term], point: Vector
) -> tuple[list[Term], list[Term], set[int]]:
    """The blocks, the effects that are placed alone, and the coordinates in the latter's means."""
    blocks, alone, means = list[Term](), list[Term](), set[int]()
    for term in sorted(terms, key=lambda term: len(term.rows)):
        may_be_block = len(term.scaling.parents) == 1 and len(blocks) < _MOST_BLOCKS
        size = sum(len(each.rows) for each in [*blocks, term])
        fits = may_be_block and size <= _MOST_IN_BLOCKS and len(terms) <= 2 * _MOST_BLOCKS
        may_be_series = may_be_block and size <= _MOST_IN_A_SERIES
        if not term.is_normal:
            if fits and sum(np.isin(other.rows, term.rows).any() for other in terms) == 1:
                blocks.append(term)
        elif fits or (may_be_series and term.noise):
            blocks.append(term)
        elif (is_mean := _means(probes, term, point)) is not None:
            alone.append(term.only(~is_mean)._replace(noise=None))
            means.update(term.rows[is_mean].tolist())
        elif may_be_series:
            blocks.append(term)
    return blocks, alone, means


def _with_noise(terms: list[Term]) -> list[Term]:
    """Of two terms of much the same effects, as in a state-space model, one becomes the noise."""
    kept = list[Term]()
    for term in sorted(terms, key=lambda term: -len(term.rows)):
        for number, other in enumerate(kept):
            are_plain = all(t.is_normal and len(t.scaling.parents) == 1 for t in (term, other))
            covers = (
                4 * len(term.rows) > 3 * len(other.rows) and np.isin(term.rows, other.rows).all()
            )
            if are_plain and covers and not other.noise:
                kept[number] = other._replace(noise=term.scaling)
                break
        else:
            kept.append(term)
    return kept


def _terms(links: list[Link], size: int) -> list[Term]:
    """Join the links that scale the same part of the density, as a horseshoe's two scales do."""
    groups: list[tuple[Link, Vector, list[Term]]] = []
    for link in sorted(links, key=lambda link: -len(link.term.rows)):
        rows = link.term.rows
        for _, gradient, members in groups:
            if (same := np.isclose(link.gradient, gradient[rows], 0.01, 0)).mean() >= 0.5:
                members.append(link.term.only(same))
                break
        else:
            groups.append((link, moved(np.zeros(size), rows, link.gradient), [link.term]))
    return [_product(members) for *_, members in groups]


def _product(terms: list[Term]) -> Term:
    """One term with the scales of all these. The first has all the rows."""
    if len(terms) == 1:
        return terms[0]
    rows = terms[0].rows
    parents, exponents = np.zeros((len(rows), len(terms)), int), np.zeros((len(rows), len(terms)))
    for term in terms:
        places = np.searchsorted(rows, term.rows)
        column = np.count_nonzero(exponents[places], 1)
        parents[places, column], exponents[places, column] = (x[:, 0] for x in term.scaling)
    used = exponents.any(0)
    parents = np.where(exponents != 0, parents, parents[:, :1])
    shared = (parents == parents[0]).all()
    return Term(rows, Scaling(*(x[: 1 if shared else None, used] for x in (parents, exponents))))


def _pooled(terms: list[Term], free: np.ndarray) -> Term:
    """The `free` rows of all these terms as one, in which each row keeps its own scales."""
    if len(terms) == 1:
        return terms[0].only(free[terms[0].rows])
    width = max(term.scaling.parents.shape[1] for term in terms)
    parents, exponents = np.zeros((len(free), width), int), np.zeros((len(free), width))
    for rows, scaling, *_ in terms:
        padding = (0, 0), (0, width - scaling.parents.shape[1])
        parents[rows] = np.pad(scaling.parents, padding, "edge")
        exponents[rows] = np.pad(scaling.exponents, padding)
    rows = np.flatnonzero(exponents.any(1) & free)
    return Term(rows, Scaling(parents[rows], exponents[rows]))


def _means(probes: Probes, term: Term, point: Vector) -> np.ndarray | None:
    """The rows that make up the others' means. None unless the others are then independent."""
    centre, is_mean = probes.prior_gradient(term, point), np.zeros(len(term.rows), bool)

    def response(by: Vector) -> Vector:
        return centre - probes.prior_gradient(term, moved(point, term.rows, by))

    for _ in range(_MOST_MEANS + 1):
        moves = [probes.offsets(len(is_mean)) * ~is_mean for _ in range(2)]
        one, other = (np.where(is_mean, 0.0, response(by) / by) for by in moves)
        if (abs(one - other) <= 0.01 * abs(one)).all():
            return is_mean
        # A mean reaches many effects, so it responds the most to all of them together.
        is_mean[np.argmax(abs(one - other))] = True
    return None


def _in_order(blocks: list[Term], size: int) -> list[Term]:
    """Upper levels first. The lowest level is the one that shares the fewest of its rows."""
    left, ordered = list(blocks), list[Term]()
    while left:
        uses = np.bincount(np.concatenate([term.rows for term in left]), minlength=size)
        shares = [((uses[term.rows] == 1).mean(), len(term.rows)) for term in left]
        ordered.insert(0, left.pop(shares.index(max(shares))))
    return ordered


def _blank(
    probes: Probes, planned: list[tuple[Indices, Term | None, bool]], alone: Term | None
) -> Coordinates | None:
    """A stage for each of these: its rows, its term, and whether its means come before it."""
    if not any(term for _, term, _ in planned):
        return None
    size, mapped = len(probes.leaves), np.concatenate([rows for rows, *_ in planned])
    head = np.setdiff1d(np.arange(size), mapped)
    order = np.concatenate([head, mapped]).astype(np.int32)
    places, earlier, stages = np.argsort(order).astype(np.int32), 0, []
    was_centred = np.zeros(size, bool)
    for rows, *_ in probes.noncentred:
        was_centred[rows] = True

    def zeros(*shape: int) -> np.ndarray:
        return np.zeros(shape, float_dtype())

    def placed(scaling: Scaling) -> Scaling:
        return Scaling(places[scaling.parents], scaling.exponents.astype(float_dtype()))

    for rows, term, has_means in planned:
        vector, slopes = zeros(len(rows)), zeros(earlier, len(rows)) if earlier else None
        basis = vector if term and term is alone else zeros(len(rows), len(rows))
        stage = Stage(vector, basis, vector, slopes)
        if term:
            stage = stage._replace(
                scaling=placed(term.scaling),
                offset=zeros(len(term.scaling.parents)),
                noise=term.noise and placed(term.noise),
                noise_line=term.noise and zeros(2),
                heavy_tailed=None if term.is_normal else np.ones((), bool),
                prior_intercept=vector,
                prior_slopes=slopes if has_means else None,
                noncentred=was_centred[rows] if was_centred[rows].any() else None,
            )
        stages.append(stage)
        earlier += len(rows)
    bounded = probes.floors is not None and (probes.floors[head] >= 0).any()
    floors = probes.floors[head].astype(float_dtype()) if bounded else None  # type: ignore[index]
    return Coordinates(order, places, floors, tuple(stages)).neutral()


def describe(coordinates: Coordinates, layout: Layout) -> str:
    """What scales what, in a line."""
    sizes = np.array([np.prod(shape, dtype=int) for shape in layout.free_shapes])
    leaves = np.repeat(np.arange(len(sizes)), sizes)

    def names(places: np.ndarray) -> str:
        found, counts = np.unique(leaves[coordinates.order[places]], return_counts=True)
        first = np.sort(coordinates.order[places])[np.cumsum(counts) - counts]
        listed = []
        for leaf, count, index in zip(found, counts, first, strict=True):
            name = layout.leaf_names[leaf]
            if count < sizes[leaf]:
                name = layout.names[index] if count == 1 else f"{count} of {name}"
            listed.append(name)
        return ", ".join(listed[:4]) + f" and {len(listed) - 4} more" * (len(listed) > 4)

    def scales(stage: Stage) -> np.ndarray:
        return np.unique(np.hstack([s.parents.ravel() for s in (stage.scaling, stage.noise) if s]))

    parts = [
        f"{names(np.arange(span.start, span.stop))} by {names(scales(stage))}"
        for stage, span in zip(coordinates.stages, coordinates.spans[1:], strict=True)
        if stage.scaling is not None
    ]
    found = "; ".join(parts)
    if coordinates.is_neutral():
        return f"Warm-up kept the model as written, which fitted as well as rescaling {found}."
    return f"Warm-up rescaled {found}."
