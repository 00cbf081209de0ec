"""The symmetric loss, several positives, extra negatives and smoothing, alone and together."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType

from jaxcpc.loss import info_nce, info_nce_with_metrics

EXTRAS = ("weights", "key_mask", "shared_keys", "hard_negatives", "label_smoothing")
EVERYTHING = (*EXTRAS, "symmetric", "same_group", "exclude_self")


def example(forms, count=12, num_keys=12, width=3, seed=0, devices=1):
    """Arguments that use the given forms. Any listed positives lie on their query's device."""
    rng = np.random.default_rng(seed)
    shapes = {"queries": (count,), "keys": (num_keys,), "shared_keys": (5,)}
    arrays = {k: rng.normal(size=(*v, width)).astype(np.float32) for k, v in shapes.items()}
    each, rows = num_keys // devices, np.arange(count) % num_keys
    offered = arrays | {
        "weights": rng.uniform(size=count) * (rng.uniform(size=count) < 0.8),
        "key_mask": rng.uniform(size=num_keys) < 0.8,
        "hard_negatives": rng.normal(size=(count, 2, width)).astype(np.float32),
        "label_smoothing": 0.2,
        "query_groups": rng.integers(-1, 5, size=count),
        "positives": rows // each * each + (rows + rng.integers(1, max(each, 2), count)) % each,
        "symmetric": True,
        "exclude_self": True,
    }
    arguments = {k: v for k, v in offered.items() if k in ("queries", "keys", *forms)}
    for name, option in ("same_group", "positives"), ("other_groups", "negatives"):
        if name in forms:
            arguments |= {option: name, "key_groups": rng.integers(-1, 4, size=num_keys)}
    if "own_group" in forms:
        arguments |= {"negatives": "same_group", "key_groups": rng.integers(3, size=num_keys)}
    return arguments | {"temperature": 0.7}


@st.composite
def cases(draw, devices=1):
    """Any combination that has a meaning, in any shape that it allows."""
    positives = draw(st.sampled_from(["diagonal", "positives", "same_group"]))
    negatives = ["all", "other_groups"] + ["own_group"] * (positives != "same_group")
    negatives = draw(st.sampled_from(negatives))
    offered = [*EXTRAS, *["symmetric"] * (positives != "positives")]
    offered += ["exclude_self"] * (positives != "diagonal")
    offered += ["query_groups"] * (positives == "same_group" or negatives != "all")
    forms = {positives, negatives, *(name for name in offered if draw(st.booleans()))}
    count = devices * draw(st.integers(2, 24 // devices))
    spare = 0 if devices > 1 or "symmetric" in forms else draw(st.integers(0, 9))
    shape = count, count + spare, draw(st.integers(1, 6))
    arguments = example(forms, *shape, draw(st.integers(0, 999)), devices)
    return arguments, draw(st.none() | st.integers(1, 9))


def under_shard_map(arguments, devices, block_size):
    """What `fused` gives, from each device's own rows with `axis_name`."""
    options = {k: v for k, v in arguments.items() if isinstance(v, str | bool)}
    arrays = {k: v for k, v in arguments.items() if k not in options}
    if "positives" in arrays:
        arrays["positives"] = arrays["positives"] % (len(arrays["keys"]) // devices)

    def on_device(arrays):
        loss, metrics = info_nce_with_metrics(
            **arrays, **options, axis_name="devices", block_size=block_size
        )
        directions = 2 if "symmetric" in options else 1
        return loss, metrics[:2], [array.reshape(directions, -1) for array in metrics[2:]]

    split = {k: np.ndim(v) and k != "shared_keys" for k, v in arrays.items()}
    mapped = jax.shard_map(
        on_device,
        mesh=jax.make_mesh((devices,), ("devices",), (AxisType.Auto,)),
        in_specs=({k: jax.P("devices") if v else jax.P() for k, v in split.items()},),
        out_specs=(jax.P(), jax.P(), jax.P(None, "devices")),
    )

    def loss(learned, arrays):
        loss, means, per_query = mapped(arrays | learned)
        return loss, [loss, *means, *map(jnp.ravel, per_query)]

    learned = {k: v for k, v in arrays.items() if np.ndim(v) > 1 or k == "temperature"}
    gradients, values = jax.jit(jax.grad(loss, has_aux=True))(learned, arrays)
    names = "loss", "accuracy", "bound", "losses", "hits", "weights", "candidates"
    return dict(zip(names, values, strict=True)) | {"gradients": gradients}


def placed(arguments, sharding):
    return {
        k: jax.device_put(v, sharding) if np.ndim(v) and len(v) % 4 == 0 else v
        for k, v in arguments.items()
    }


def on_devices(kind, devices=4):
    return jax.NamedSharding(jax.make_mesh((devices,), ("devices",), (kind,)), jax.P("devices"))


@pytest.mark.slow
@pytest.mark.usefixtures("four_devices")
@pytest.mark.parametrize("devices", [1, 2, 4])
def test_every_combination_matches_the_dense_formula(devices, fused, dense, agree):
    @settings(max_examples=15, deadline=None, derandomize=True, database=None)
    @given(cases(devices))
    def check(case):
        arguments, block_size = case
        if devices == 1:
            agree(fused(**arguments, block_size=block_size), dense(**arguments))
        else:
            agree(under_shard_map(arguments, devices, block_size), dense(**arguments))

    check()


@pytest.mark.usefixtures("four_devices")
def test_all_forms_together_on_four_devices(dense, agree):
    arguments = example(EVERYTHING, 20, 20)
    agree(under_shard_map(arguments, 4, 2), dense(**arguments))


@pytest.mark.parametrize(
    "forms",
    [
        ("symmetric", "key_mask", "shared_keys"),
        pytest.param(
            ("same_group", "exclude_self", "shared_keys", "hard_negatives"), marks=pytest.mark.slow
        ),
        pytest.param(EVERYTHING, marks=pytest.mark.slow),
    ],
)
def test_large_blocks_are_right_on_both_sides_of_the_safe_range(forms, fused, dense, agree):
    arguments = example(forms, 301, 301, 4)
    for name in {"queries", "keys", "shared_keys", "hard_negatives"} & {*arguments}:
        arguments[name] /= np.linalg.norm(arguments[name], axis=-1, keepdims=True)
    for temperature in 1.0, 1 / 21.9, 1 / 43.9, 1 / 44.1, 0.001:
        arguments["temperature"] = temperature
        agree(fused(**arguments, block_size=128), dense(**arguments), 2e-6 / temperature + 1e-5)


def test_the_reference_formula_is_optax_on_clip_and_khoslas_on_supcon(dense):
    arguments = example(("same_group",))
    queries, keys, labels = (arguments[name] for name in ("queries", "keys", "key_groups"))
    targets = optax.smooth_labels(np.eye(12), 0.1)
    clip = [
        optax.softmax_cross_entropy(s, targets).mean() for s in (queries @ keys.T, keys @ queries.T)
    ]
    found = dense(queries, keys, symmetric=True, label_smoothing=0.1).loss
    assert found == pytest.approx(np.mean(clip), rel=1e-5)

    losses, odds = [], np.exp(keys @ keys.T)
    for i in range(12):
        others = [j for j in range(12) if j != i]
        if positives := [j for j in others if labels[j] == labels[i]]:
            losses.append(-np.log(odds[i, positives] / odds[i, others].sum()).mean())
    found = dense(keys, keys, "same_group", key_groups=labels, exclude_self=True).loss
    assert found == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.slow
def test_five_captions_an_image_need_no_equal_sides(fused, dense, agree):
    arguments = example(("symmetric", "same_group", "query_groups"), 35, 7)
    agree(fused(**arguments, block_size=8), dense(**arguments))


def test_what_padding_holds_does_not_matter_in_either_direction(fused, dense, agree):
    arguments = example(EVERYTHING)
    expected = dense(**arguments)
    for name in "queries", "keys", "hard_negatives":
        arguments[name][~arguments["key_mask"]] = np.nan
    agree(fused(**arguments), expected)
    nothing = fused(**arguments | {"key_mask": np.zeros(12, bool)})
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(nothing))
    for change in {"label_smoothing": 1.5}, {"temperature": -1.0}:
        assert np.isnan(fused(**arguments | change)["loss"])

    collapsed = {k: np.full_like(v, 0.3) for k, v in arguments.items() if np.ndim(v) > 1}
    result = fused(**arguments | collapsed)
    assert result["accuracy"] == 0
    assert result["bound"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("rows", [4, 200])
def test_a_symmetric_loss_near_zero_keeps_its_digits(rows):
    features, expected = np.eye(rows, dtype=np.float32), (rows - 1) * np.exp(-30)
    found = info_nce(features, features, temperature=1 / 30, symmetric=True)
    assert found == pytest.approx(expected, rel=1e-4, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (jnp.bfloat16, 0.01)])
def test_the_forms_keep_float64_and_widen_bfloat16(dtype, tolerance, x64, fused, dense, agree):
    arguments = example(EVERYTHING, 150, 150)
    arguments |= {k: v.astype(dtype) for k, v in arguments.items() if np.ndim(v) > 1}
    result, expected = fused(**arguments), dense(**arguments)
    agree(result, expected, tolerance)
    np.testing.assert_allclose(result["losses"], expected.losses, rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"num_negatives": 9, "key": jax.random.key(0)},
        pytest.param({"implementation": "pallas", "label_smoothing": 0.2}, marks=pytest.mark.slow),
    ],
)
def test_sampling_and_the_kernels_take_hard_negatives(options, fused, dense, agree):
    arguments = example(("own_group", "hard_negatives"))
    smoothing = options.get("label_smoothing", 0)
    agree(fused(**arguments, **options), dense(**arguments, label_smoothing=smoothing))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forms", "rows"),
    [
        (("symmetric", "shared_keys"), 12),
        (("symmetric",), 300),
        (("same_group", "exclude_self", *EXTRAS), 300),
        (EVERYTHING, 300),
    ],
)
def test_the_gradient_of_the_gradient_is_right(forms, rows, dense):
    arguments = example(forms, rows, rows)
    point = {name: arguments[name] for name in ("queries", "keys", "temperature")}
    way = {"queries": point["keys"], "keys": point["queries"], "temperature": 0.3}

    def slope(point):
        gradients = jax.grad(lambda p: info_nce(**arguments | p, block_size=rows // 3))(point)
        return sum(jnp.vdot(gradients[name], way[name]) for name in way)

    def moved(step):
        at = {name: np.float64(point[name]) + step * np.float64(way[name]) for name in way}
        return dense(**arguments | at).gradients

    ahead, behind = moved(1e-5), moved(-1e-5)
    expected = {name: (ahead[name] - behind[name]) / 2e-5 for name in way}
    chex.assert_trees_all_close(jax.jit(jax.grad(slope))(point), expected, rtol=1e-3, atol=1e-6)


def products(loss, *shapes):
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return jax.jit(loss).lower(*shapes).as_text().count("dot_general")


def test_the_symmetric_loss_takes_four_products_and_a_fixed_queue_two_more():
    def clip(queries, keys):
        return info_nce(queries, keys, symmetric=True)

    def moco(queries, keys, queue):
        return info_nce(queries, keys, shared_keys=queue)

    rows = 2048, 8
    assert products(clip, rows, rows) == 1
    assert products(jax.value_and_grad(clip, (0, 1)), rows, rows) == 4
    assert products(jax.value_and_grad(moco, (0, 1)), rows, rows, rows) == 3 + 2


@pytest.mark.parametrize(
    ("forms", "order"),
    [((), 2), *(pytest.param(EVERYTHING, order, marks=pytest.mark.slow) for order in (1, 2))],
)
def test_no_form_and_no_second_derivative_holds_all_scores(forms, order):
    arguments = example(forms, 32768, 32768, 8)
    options = {k: v for k, v in arguments.items() if isinstance(v, str | bool)}
    arrays = {k: v for k, v in arguments.items() if k not in options}

    def loss(queries, arrays):
        return info_nce(**arrays | {"queries": queries}, **options, block_size=128)

    def penalty(queries, arrays):
        return jnp.sum(jax.grad(loss)(queries, arrays) ** 2)

    program = jax.jit(jax.grad(loss if order == 1 else penalty)).lower(arrays["queries"], arrays)
    assert program.compile().memory_analysis().temp_size_in_bytes < 32768**2 * 4 / 10


@pytest.mark.usefixtures("four_devices")
@pytest.mark.slow
@pytest.mark.parametrize("checked", [True, False])
def test_pmean_gives_the_whole_gradient_and_shared_keys_count_once(checked, dense):
    arguments = example(("symmetric", "shared_keys"))

    def step(scales, queue, queries, keys):
        def loss(scales):
            sides = scales[0] * queries, scales[1] * keys
            extras = {"shared_keys": scales[2] * queue, "symmetric": True}
            return info_nce_with_metrics(*sides, None, 0.7, "devices", **extras)

        gradients, metrics = jax.grad(loss, has_aux=True)(scales)
        return jax.lax.pmean(gradients, "devices"), metrics.candidates

    whole, split, names = jax.P(), jax.P("devices"), ("queries", "keys", "shared_keys")
    specs = {"in_specs": (whole, whole, split, split), "out_specs": (whole, split)}
    mapped = jax.shard_map(step, mesh=on_devices(AxisType.Auto).mesh, check_vma=checked, **specs)
    found, candidates = jax.jit(mapped)(np.ones(3), *(arguments[names[i]] for i in (2, 0, 1)))
    gradients = dense(**arguments).gradients
    np.testing.assert_allclose(found, [np.vdot(gradients[n], arguments[n]) for n in names], 1e-4)
    assert candidates[0] == 12 + 5


@pytest.mark.usefixtures("four_devices")
@pytest.mark.parametrize(
    ("kind", "forms", "shape"),
    [
        (AxisType.Explicit, ("symmetric", "weights"), (20, 20)),
        *(
            pytest.param(kind, forms, shape, marks=pytest.mark.slow)
            for kind in (AxisType.Auto, AxisType.Explicit)
            for forms, shape in [
                (EVERYTHING, (20, 20)),
                (("positives", "own_group", "exclude_self", *EXTRAS), (12, 16)),
                (("symmetric", "same_group", "query_groups"), (20, 7)),
                (("symmetric", "same_group", "query_groups"), (7, 20)),
            ]
        ),
    ],
)
def test_sharded_arrays_under_plain_jit_give_the_same(kind, forms, shape, fused, dense, agree):
    arguments = example(forms, *shape)
    agree(fused(**placed(arguments, on_devices(kind)), block_size=2), dense(**arguments))


@pytest.mark.usefixtures("four_devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("symmetric", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_device_does_only_its_share_of_the_products(kind, symmetric):
    def loss(queries, keys):
        return info_nce(queries, keys, symmetric=symmetric, block_size=100)

    sharding = on_devices(kind)
    rows = jax.ShapeDtypeStruct((1200, 16), jnp.float32, sharding=sharding)
    with jax.set_mesh(sharding.mesh):
        text = jax.jit(jax.grad(loss, (0, 1))).lower(rows, rows).compile().as_text()
    # 300 queries a device: three blocks of 100, each against all keys, in every pass.
    assert re.findall(r'"known_trip_count":{"n":"(\d+)"', text).count("3") == 1 + symmetric
    shapes = re.findall(r"= f32\[([\d,]+)\]\S* dot\(", text)
    assert sorted(shapes) == ["100,1200"] * (1 + symmetric) + ["100,16", "16,1200"]


@pytest.mark.parametrize("forms", [("symmetric",), EVERYTHING, set(EVERYTHING) - {"symmetric"}])
def test_the_forms_compile_for_accelerators_in_little_memory(forms, accelerator, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: accelerator.backend)
    arguments = example(forms, 65536, 65536, 1)
    options = {k: v for k, v in arguments.items() if isinstance(v, str | bool)}
    rest = {k: v for k, v in arguments.items() if k not in options and np.ndim(v) < 2}
    features = {
        k: jax.ShapeDtypeStruct((*v.shape[:-1], 512), jnp.bfloat16)
        for k, v in arguments.items()
        if np.ndim(v) > 1
    }
    step = jax.grad(lambda a, b: info_nce_with_metrics(**a, **b, **options), has_aux=True)
    if accelerator.compiles:
        assert accelerator.compile(step, features, rest).memory_analysis().temp_size_in_bytes < 3e9
    else:
        assert "stablehlo.case" not in accelerator.lower(step, features, rest).mlir_module()
