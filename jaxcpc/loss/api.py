"""The public loss: its arguments are checked and planned here, and `objective` computes it."""

from collections.abc import Hashable
from typing import Any, Literal

from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxcpc.loss.checks import Inputs, checked
from jaxcpc.loss.devices import device_count
from jaxcpc.loss.negatives import Negatives
from jaxcpc.loss.objective import InfoNCEMetrics, loss_alone, loss_and_metrics
from jaxcpc.loss.options import Implementation, Options, check_each, combined
from jaxcpc.loss.plan import Plan, make_plan


def info_nce(
    queries: ArrayLike,
    keys: ArrayLike,
    positives: ArrayLike | Literal["same_group"] | None = None,
    temperature: ArrayLike = 1.0,
    axis_name: Hashable | None = None,
    *,
    weights: ArrayLike | None = None,
    key_mask: ArrayLike | None = None,
    query_groups: ArrayLike | None = None,
    key_groups: ArrayLike | None = None,
    negatives: Negatives = "all",
    num_negatives: int | None = None,
    key: Array | None = None,
    implementation: Implementation = "xla",
    block_size: int | None = None,
    symmetric: bool = False,
    exclude_self: bool = False,
    shared_keys: ArrayLike | None = None,
    hard_negatives: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
) -> Float[Array, ""]:
    """The InfoNCE loss (van den Oord, Li and Vinyals 2018), without the matrix of scores.

    With `s = queries @ keys.T / temperature`, query i loses
    `log Σ_j exp(s[i, j]) − s[i, positives[i]]`, where j runs over its positive and its
    negatives. The result is the weighted mean, in float32 or wider, and 0 if no query counts.

    A bad value raises `ValueError` when it is known, and makes the loss and its gradients NaN
    when it is traced. The options combine freely, except that:

    - `exclude_self` needs a positive other than the query itself;
    - `positives` and `negatives` cannot both be "same_group";
    - `symmetric` takes no array of `positives`. Its sides may differ in length, as with five
      captions an image, given both kinds of group, several positives, and no `weights`,
      `key_mask` or `exclude_self`;
    - `num_negatives` and "pallas" refuse each other, `symmetric`, several positives, `exclude_self`
      and `shared_keys`, and `num_negatives` also refuses `label_smoothing`.

    Args:
        queries: Shape (Q, D). They are not normalised.
        keys: Shape (N, D).
        positives: The row of this device's `keys` that each query must pick. Default: i.
            With "same_group", every key of the query's group is a positive, and the query loses
            the mean over them (Khosla et al. 2020). A query with none is left out.
        temperature: A positive scalar, which may be learned.
        axis_name: A `pmap`, `shard_map` or `vmap` axis. Keys from every device are then
            negatives, and every device gets the mean over all queries. Reduce the gradients
            of replicated parameters with `jax.lax.pmean`.
        weights: One weight a query. A weight of 0 leaves the query out, whatever it holds.
        key_mask: False for a padded key. It is no one's negative, and a query that has it as
            its positive is left out.
        query_groups: One integer id a query. Default: the group of its positive, or with
            several positives that of key i.
        key_groups: One integer id a key. An id means the same on every device.
        negatives: "all" keys, those in the query's "same_group", or those in "other_groups".
            The positive always counts.
        num_negatives: Sample this many of those negatives for each query, uniformly and without
            replacement. A query that has fewer uses all that it has. All queries' samples come
            from one shuffle, so they are not independent.
        key: The random key for `num_negatives`; the same one on every device.
        implementation: "xla", or "pallas" for the opt-in GPU and TPU kernels.
        block_size: How many queries are scored at once. Default: chosen for the back end.
        symmetric: Each key must also pick its query, and the loss is the mean of both directions,
            as in CLIP. `weights` and `key_mask` then apply to row i of both sides: a pair of
            weight 0 is still a negative for the others, and a masked pair is not. `shared_keys`
            and `hard_negatives` serve the queries only.
        exclude_self: Key i is query i itself, so it is neither its positive nor its negative.
        shared_keys: Shape (S, D): more negatives for every query, such as MoCo's queue. Every
            device passes the same ones, and they count once.
        hard_negatives: Shape (Q, K, D): more negatives, each query's own.
        label_smoothing: The part of the target, from 0 to 1, that is spread evenly over a query's
            positives and negatives.

    >>> import jax.numpy as jnp
    >>> print(f"{info_nce(jnp.zeros((4, 8)), jnp.ones((4, 8))):.4f}")  # log 4
    1.3863
    >>> print(f"{info_nce(jnp.eye(4), jnp.eye(4), temperature=0.1):.4f}")
    0.0001
    """
    return loss_alone(*_prepared(**locals()))


def info_nce_with_metrics(
    queries: ArrayLike,
    keys: ArrayLike,
    positives: ArrayLike | Literal["same_group"] | None = None,
    temperature: ArrayLike = 1.0,
    axis_name: Hashable | None = None,
    *,
    weights: ArrayLike | None = None,
    key_mask: ArrayLike | None = None,
    query_groups: ArrayLike | None = None,
    key_groups: ArrayLike | None = None,
    negatives: Negatives = "all",
    num_negatives: int | None = None,
    key: Array | None = None,
    implementation: Implementation = "xla",
    block_size: int | None = None,
    symmetric: bool = False,
    exclude_self: bool = False,
    shared_keys: ArrayLike | None = None,
    hard_negatives: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
) -> tuple[Float[Array, ""], InfoNCEMetrics]:
    """`info_nce` and its `InfoNCEMetrics`, from the same pass. It suits `has_aux=True`.

    >>> import jax.numpy as jnp
    >>> loss, metrics = info_nce_with_metrics(jnp.eye(4), jnp.eye(4), temperature=0.1)
    >>> print(f"{metrics.accuracy:.0%}, {metrics.bound:.2f} nats")
    100%, 1.39 nats
    """
    return loss_and_metrics(*_prepared(**locals()))


def _prepared(key: Array | None, **arguments: Any) -> tuple[Inputs, Array | None, Options, Plan]:
    several = isinstance(arguments["positives"], str)
    if several and (given := arguments["positives"]) != "same_group":
        raise ValueError(f"positives must be rows of keys or 'same_group', not {given!r}.")
    inputs = Inputs(*(arguments.pop(name) for name in Inputs._fields))
    options = Options(several_positives=several, **arguments)
    check_each(options)
    inputs = checked(inputs._replace(positives=None) if several else inputs, options.exclude_self)
    options = combined(inputs, options, key)
    others = len(inputs.keys) * device_count(options.axis_name) - 1
    if options.num_negatives is not None and options.num_negatives >= others:
        options = options._replace(num_negatives=None)
    return inputs, key, options, make_plan(inputs, options)
