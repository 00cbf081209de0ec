import jax
import numpy as np
import pytest
from scipy import stats

from jaxbayes.core.noise import stream
from jaxbayes.models import mmsb
from jaxbayes.models.mmsb import events, nodes, sweep
from jaxbayes.models.mmsb.network import HIDDEN, Form, Network

KEY = jax.random.key(0)
DIRECTED = Form(directed=True, assortative=False, degree_corrected=True, link="poisson")
FORMS = [
    DIRECTED,
    pytest.param(Form(False, True, False, "poisson"), marks=pytest.mark.slow),
    Form(directed=True, assortative=False, degree_corrected=False, link="bernoulli"),
    pytest.param(Form(False, False, True, "poisson"), marks=pytest.mark.slow),
    pytest.param(Form(False, True, False, "bernoulli"), marks=pytest.mark.slow),
]


def chances(position, sources, targets, form):
    degrees = position.get("degrees", np.ones((1, 4, 1)))
    sent, received = (position["memberships"][:, ends] for ends in (sources, targets))
    rates = np.einsum("npk,nkl,npl->np", sent, position["blocks"], received)
    rates = rates * degrees[:, sources, 0] * degrees[:, targets, -1]
    return -np.expm1(-rates) if form.link == "poisson" else rates


def from_the_model(form, size):
    """Networks of 4 nodes in 3 groups, with the first pair hidden."""
    generator, cells, density, alpha = np.random.default_rng(0), form.cells(3), 0.3, 0.6
    position = {"memberships": generator.dirichlet(np.full(3, alpha), (size, 4))}
    values = generator.random((size, cells.max() + 1))
    if form.link == "poisson":
        between = (np.arange(cells.max() + 1) >= 3).astype(int)
        rates = generator.exponential(1 / density, (size, 2))[:, between]
        values = generator.gamma(np.where(between, 0.5, 1), 1 / rates)
    position["blocks"] = values[:, cells]
    if form.degree_corrected:
        position["degree_shape"] = shape = generator.lognormal(0, sweep.DEGREE_SHAPE_SPREAD, size)
        shape = shape[:, None, None]
        position["degrees"] = generator.gamma(shape, 1 / shape, (size, 4, form.sides))
    pairs = np.nonzero(~np.eye(4, dtype=bool) if form.directed else ~np.tri(4, dtype=bool))
    status = (generator.random((size, len(pairs[0]))) < chances(position, *pairs, form)).astype(int)
    status[:, 0] = HIDDEN
    constant = [np.array([x] * size) for x in (*pairs, alpha, density)]
    return position, Network(*constant[:2], status, *constant[2:], form)


def drift_of(form, run_each, largest_drift):
    position, data = from_the_model(form, 10_000)

    def statistics(p):
        chance, shares = chances(p, data.sources[0], data.targets[0], form), p["memberships"]
        rest = [np.tanh(p[name]) for name in p if name != "memberships"]
        return [
            chance,
            chance * (data.status > 0),
            (shares**2).sum(2),
            shares[:, 0] * shares[:, 1],
            *rest,
        ]

    after = run_each(mmsb.gibbs(), data, position, 8)
    return largest_drift(statistics(position), statistics(after))


@pytest.fixture(autouse=True)
def moderate_degrees(monkeypatch):
    """A narrower prior keeps simulated degrees above the floor that guards against underflow."""
    monkeypatch.setattr(sweep, "DEGREE_SHAPE_SPREAD", 0.5)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_gewekes_joint_test(form, run_each, largest_drift):
    assert drift_of(form, run_each, largest_drift) < 4.5


@pytest.mark.slow
def test_gewekes_test_catches_a_missing_hastings_term(run_each, largest_drift, monkeypatch):
    propose = nodes._propose

    def wrong(variates, node, *rest):
        return propose(variates, node, *rest)[0], -variates.slack[node]

    monkeypatch.setattr(nodes, "_propose", wrong)
    assert drift_of(FORMS[1].values[0], run_each, largest_drift) > 4.5


@pytest.mark.parametrize("form", [DIRECTED, FORMS[2]], ids=str)
def test_logdensity_satisfies_steins_identity_under_the_model(form):
    """E[f′(x) + f(x) ∂ log p] = 0 where f vanishes at the ends, at 4.5 standard errors."""
    position, data = from_the_model(form, 10_000)
    slopes = jax.jit(jax.vmap(jax.grad(mmsb.logdensity)))(position, data)
    for name, x in position.items():
        slope, top = np.asarray(slopes[name]), 1 if form.link == "bernoulli" else np.inf
        if name == "memberships":  # Along the simplex, between its first two corners.
            x, slope, top = x[..., 0], slope[..., 0] - slope[..., 1], x[..., 0] + x[..., 1]
        terms = (1 - 2 * x / top + x * (1 - x / top) * (slope - 1)) * np.exp(-x)
        assert (abs(terms.mean(0)) < 4.5 * terms.std(0) / len(x) ** 0.5).all(), name


def test_poisson_counts_with_and_without_zero():
    rates, size = np.array([1e-12, 0.7, 150, 0.7, 0]), 20_000
    forced = np.repeat([True, True, True, False, False], size)
    draw = jax.jit(lambda *arguments: events.poisson_counts(stream(KEY), *arguments))
    counts = np.asarray(draw(np.repeat(rates, size), forced)).reshape(5, size)
    assert (counts[0] == 1).all() and (counts[4] == 0).all()
    for rate, values, least in zip(rates[1:4], counts[1:4], (1, 1, 0), strict=True):
        support = np.arange(least, 400)
        cumulative = stats.poisson.pmf(support, rate).cumsum() / stats.poisson.sf(least - 1, rate)
        # By the Dvoretzky-Kiefer-Wolfowitz inequality, a false alarm has probability 1e-4.
        assert abs((values[:, None] <= support).mean(0) - cumulative).max() < (5 / size) ** 0.5


def test_no_array_of_all_nodes_is_copied_for_each_node(largest_copy_in_native_loops):
    data, start = mmsb.prepare(KEY, np.c_[:3000, 1:3001], num_groups=2)
    assert largest_copy_in_native_loops(mmsb.gibbs(), data, start) < 3000


@pytest.mark.parametrize("link", ["poisson", "bernoulli"])
def test_it_lowers_for_accelerators(lower_for, link):
    data, start = mmsb.prepare(KEY, np.c_[:9, 1:10], num_groups=3, link=link)
    assert "dot_general" in lower_for(mmsb.gibbs(), data, start)
