"""The calls of `sample` behind the stored fits and checkpoints, on targets with exact answers.

A stored run knows its functions by their names and numbers, so none of them may be edited.
"""

from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np

import jaxbayes as jb

Y = np.array([0.5, -40.0])
SD = np.array([0.02, 30.0])  # So unequal that a chain which lost its tuning does not mix.
SHARES = np.array([0.2, 0.3, 0.5])
MOMENTS = {
    "mu": (Y, SD),
    "rate": (5.0, np.sqrt(5.0)),
    "z": (1.3, np.sqrt(0.61)),
    "shift": (1.3, np.sqrt(1.61)),
    "effects": (0.0, 0.5),
    "twice": (10.0, np.sqrt(20.0)),
}
"""The exact mean and standard deviation of all that the fits keep."""


def smooth(p, y):
    return -jnp.sum(((p["mu"] - y) / SD) ** 2) / 2 + 4 * jnp.log(p["rate"]) - p["rate"]


def mixed(p, y):
    return smooth(p, y) + jnp.log(SHARES)[p["z"]] - (p["shift"] - p["z"]) ** 2 / 2


def twice_the_rate(p):
    return {"twice": 2 * p["rate"], "mu": p["mu"][:2]}


def half_the_rate(p, y):
    return {"half": p["rate"] / 2}


LABELS = {"dims": {"mu": ["site"]}, "coords": {"site": ["north", "Zürich"]}}


def draw_shift(key, position):
    return position["z"] + jax.random.normal(key)


def propose_z(key, z):
    return jax.random.choice(key, len(SHARES))


class Counted(NamedTuple):
    position: Any
    steps: jax.Array


class CountingWalk:
    """A user's own kernel: a random walk whose state also counts its steps."""

    def __init__(self, width):
        self.width = width

    def init(self, logdensity, position):
        return Counted(position, jnp.zeros((), jnp.int32))

    def step(self, key, logdensity, state):
        move_key, accept_key = jax.random.split(key)
        move, old = self.width * jax.random.normal(move_key, (3,)), state.position
        new = {"mu": old["mu"] + SD * move[:2], "rate": old["rate"] + 2 * move[2]}
        accepted = jnp.log(jax.random.uniform(accept_key)) < logdensity(new) - logdensity(old)
        position = jax.tree.map(lambda a, b: jnp.where(accepted, a, b), new, old)
        return Counted(position, state.steps + 1), {"steps": state.steps + 1}


class Call(NamedTuple):
    kernel: Any = None
    logdensity: Any = smooth
    keep: Any = None
    chains: int = 4
    warmup: int | None = None
    thin: int = 1

    def sample(self, draws, checkpoint=None, **further):
        init, supports = {"mu": [0.5, 0.0], "rate": 1.0}, {"rate": jb.positive}
        if self.logdensity is mixed:
            init, supports = init | {"z": 0, "shift": 0.0}, supports | {"z": jb.discrete}
        options = self._asdict() | {"data": Y, "draws": draws, "checkpoint": checkpoint}
        return jb.sample(jax.random.key(0), init=init, supports=supports, **options, **further)

    def extend(self, fit, draws, **further):
        options = {"data": Y, "kernel": self.kernel, "keep": self.keep}
        return jb.extend(fit, self.logdensity, draws=draws, **options, **further)


GIBBS = jb.gibbs({("mu", "rate", "shift"): jb.nuts(), "z": jb.categorical(3)})
OTHER_KERNELS = jb.gibbs(
    {
        "mu": jb.elliptical_slice(Y, np.diag(4 * SD**2)),
        "rate": jb.mixture([jb.slice_sampler(), jb.repeat(jb.random_walk(), 2)], [0.25, 0.75]),
        "shift": jb.exact(draw_shift),
        "z": jb.metropolis_hastings(propose_z),
    }
)
BLACKJAX = jb.from_blackjax(
    blackjax.hmc,
    step_size=0.4,
    inverse_mass_matrix=np.float32([*SD**2, 0.25]),
    num_integration_steps=3,
)
FITS = {
    "hmc": Call(jb.hmc()),
    "mala": Call(jb.mala(), thin=2),
    "random_walk": Call(jb.random_walk(), thin=3),
    "slice": Call(jb.slice_sampler()),
    "gibbs": Call(GIBBS, mixed),
    "other_kernels": Call(OTHER_KERNELS, mixed, thin=2),
    "cycle": Call(jb.cycle(jb.nuts())),
    "blackjax": Call(BLACKJAX, warmup=200),
    "own_kernel": Call(CountingWalk(1.2), warmup=200, thin=3),
    "keep_names": Call(keep=["rate"]),
    "keep_function": Call(keep=twice_the_rate),
    "many_hmc": Call(jb.hmc(), chains=64),
    "many_nuts": Call(chains=64),
}
CHECKPOINTS = {
    "nuts_in_warmup": (Call(), 15),
    "nuts_in_sampling": (Call(warmup=150), 170),
    "hmc_in_warmup": (Call(jb.hmc(), warmup=200), 25),
    "gibbs_in_warmup": (Call(GIBBS, mixed, warmup=200), 25),
    "gibbs_in_sampling": (Call(GIBBS, mixed, warmup=200, thin=2), 240),
}
"""Each call, and the step after which it was stopped."""
CHECKPOINT_DRAWS = 1000


def funnel(p, y):
    """`smooth`, and effects without data whose precision is `rate`."""
    return smooth(p, y) + jnp.sum(jnp.log(p["rate"]) - p["rate"] * p["effects"] ** 2) / 2


def sample_funnel(checkpoint):
    init, supports = {"mu": [0.5, 0.0], "rate": 1.0, "effects": [0.0] * 30}, {"rate": jb.positive}
    return jb.sample(jax.random.key(0), funnel, init, supports, data=Y, checkpoint=checkpoint)
