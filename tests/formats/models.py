"""The calls behind the stored checkpoints of the models and the networks.

Each takes a folder, and returns arrays by name. Those in `draws` lead with (chains, draws). The
data come from formulas: a run checks them bit for bit, and NumPy's generators may change.
"""

import functools
import itertools

import jax
import numpy as np
from flax import nnx

from jaxbayes import nn
from jaxbayes.models import bpmf, lda, mmsb


def _jitter(count):
    """Stands in for noise with a standard deviation of one."""
    return np.round(np.sqrt(2) * np.sin(np.arange(count) ** 2.0), 2)


TOPICS = np.kron(np.eye(3), [0.4, 0.3, 0.2, 0.1])
DOCUMENTS = np.array([np.roll([40, 10 * (d % 2), 0], d // 2) for d in range(18)])
COUNTS = np.rint(DOCUMENTS @ TOPICS).astype(int)

USERS, ITEMS = np.indices((12, 10)).reshape(2, -1)
TASTES = 3 + np.round(np.linspace(-1, 1, 12)[USERS] * np.linspace(-2, 2, 10)[ITEMS], 2)
RATINGS = TASTES + 0.2 * _jitter(120)

PAIRS = np.array(list(itertools.combinations(range(16), 2)))
SAME_TEAM = PAIRS[:, 0] // 8 == PAIRS[:, 1] // 8
EDGES = PAIRS[np.where(SAME_TEAM, np.arange(120) % 7 > 0, np.arange(120) % 31 == 9)]

X = np.round(np.linspace(-2, 2, 40), 2)
CURVE = np.round(2 * np.tanh(1.5 * X), 2)
Y = CURVE + 0.2 * _jitter(40)


def fit_lda(folder):
    fit = lda.fit(jax.random.key(0), COUNTS, 3, 200, chains=2, checkpoint=folder)
    return {"draws": fit.log_joint, "prediction": fit.document_topics @ fit.topic_words}


def fit_bpmf(folder):
    fit = bpmf.fit(jax.random.key(0), USERS, ITEMS, RATINGS, 1, 300, chains=2, checkpoint=folder)
    return {"draws": fit.draws["users"], "prediction": fit.predict(USERS, ITEMS).mean}


def fit_mmsb(folder):
    fit = mmsb.fit(jax.random.key(0), EDGES, 2, sweeps=300, chains=2, checkpoint=folder)
    return {"draws": fit.log_likelihood, "prediction": fit.link_probability(PAIRS)}


def fit_network(method, folder, activation=jax.numpy.tanh, seeded=False):
    """Unless `seeded`, the first weights are set here, since Flax's depend on the version."""
    module = nn.MLP(1, [3], 1, activation=activation, rngs=nnx.Rngs(0))
    if not seeded:
        module.layers[0].kernel[...] = np.float32([[0.5, -1.0, 0.75]])
        module.head.kernel[...] = np.float32([[0.75], [-0.5], [0.25]])
    posterior = nn.fit(jax.random.key(0), module, X, Y, method=method, checkpoint=folder)
    draws = np.concatenate([x.reshape(*x.shape[:2], -1) for x in posterior.draws.values()], -1)
    prediction = posterior.predict(X)
    return {"draws": draws, "prediction": prediction.mean, "std": prediction.std}


def _network(method, **options):
    return functools.partial(fit_network, method, **options)


_CHAINS = {"chains": 2, "draws": 100}
CHECKPOINTS = {
    "lda_in_warmup": (fit_lda, ".", 20),
    "lda_in_sampling": (fit_lda, ".", 110),
    "bpmf": (fit_bpmf, ".", 64),
    "mmsb": (fit_mmsb, ".", 104),
    "nn_mclmc": (_network(nn.MCLMC(warmup=300, **_CHAINS)), "mclmc", 360),
    "nn_nuts": (_network(nn.NUTS(warmup=100, **_CHAINS)), "nuts", 105),
    "nn_sghmc": (_network(nn.SGHMC(**_CHAINS)), "sghmc", 1300),
    "nn_sgld": (_network(nn.SGLD(**_CHAINS)), "sgld", 300),
    "nn_vi": (_network(nn.VI(steps=2000, draws=100)), "vi", 300),
    "nn_laplace": (_network(nn.Laplace(steps=400, draws=100)), "optimising", 50),
    "nn_ensemble": (_network(nn.Ensemble(steps=400, members=2)), "optimising", 50),
    "nn_map": (_network(nn.MAP(steps=400)), "optimising", 50),
    "nn_map_seeded": (_network(nn.MAP(steps=400), seeded=True), "optimising", 50),
    "nn_map_relu": (_network(nn.MAP(steps=400), activation=jax.nn.relu), "optimising", 50),
}
"""Each call, and the stage and the step after which it was stopped."""
