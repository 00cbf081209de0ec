"""Find an index that is out of range, which JAX would clamp without a word.

The jaxpr is read once. Whatever does not depend on a continuous parameter can be computed, in
NumPy and only if an index needs it. An element that was read out of range gets a mark, which
follows it through the later equations. It is a fault only if a mark reaches the result, so padding
that is masked by `jnp.where`, a zero weight or a `lax.cond` raises no alarm.
"""

import functools
import linecache
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from jaxbayes.core import primitives
from jaxbayes.core.primitives import MOVES, READS, WRITES, Access, aligned, shifted
from jaxbayes.core.trees import Array, is_readable, printable

_MOST_VALUES = 2**24
"""Over all the steps of a loop. An array that would be larger is left unknown."""
_MOST_STEPS = 2**22


@dataclass(frozen=True)
class Value:
    """What is known of one variable. Arrays lead with an axis of steps, as in `primitives`."""

    compute: Callable[[], np.ndarray | None] = lambda: None
    varies: bool = False
    """It depends on a continuous parameter."""
    sources: frozenset[str] = frozenset()
    """The inputs that it is made of."""
    marks: np.ndarray | None = None
    """For each element, the number of a fault that it depends on, or 0."""

    @functools.cached_property
    def known(self) -> Array:
        """Its values, or None."""
        return None if self.varies else self.compute()

    @classmethod
    def of(cls, array: Any, *names: str) -> "Value":
        def compute() -> np.ndarray | None:
            return np.asarray(array)[None] if is_readable(array) else None

        return cls(compute, sources=frozenset(names))

    def moved(self, move: Callable[[np.ndarray], Any]) -> "Value":
        return Value(
            lambda: None if self.known is None else move(self.known),
            self.varies,
            self.sources,
            None if self.marks is None else move(self.marks),
        )


class Fault(NamedTuple):
    """One value of an index, out of range in one place."""

    value: int
    size: int
    operand: frozenset[str]
    sources: frozenset[str]
    calls: tuple[Any, ...]
    """The equation, after those that called it."""
    gives_nan: bool

    def place(self) -> str:
        """The user's line. JAX's own functions are traced once, so theirs may be an earlier one."""
        calls = [e for e in self.calls if e is self.calls[-1] or e.primitive.name == "jit"]
        own = [e for e in calls if "take" in e.params.get("name", "")] or calls[-1:]
        where = source_info_util.summarize(own[0].source_info).partition(" (")[0]
        if where.count(":") < 2:
            return ""
        path, number, _ = where.rsplit(":", 2)
        text = linecache.getline(path, int(number)).strip()[:120]
        return f"{os.path.basename(path)}, line {number}" + (text and f": {text}")


def _greatest(marks: Sequence[np.ndarray | None]) -> np.ndarray | None:
    present = [x for x in marks if x is not None]
    return functools.reduce(np.maximum, present) if present else None


def _is_deliberate(equation: Any) -> bool:
    """Whether a read says what should happen out of range, as `x.at[i].get(mode="clip")` does."""
    mode, fill = equation.params.get("mode"), equation.params.get("fill_value")
    if mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        return False
    # With a scalar index the mode leaves no trace in the jaxpr, so only the caller tells.
    frames = getattr(equation.source_info.traceback, "frames", [])
    if any(f.function_name.endswith("get") and "array_methods" in f.file_name for f in frames):
        return True
    if mode == lax.GatherScatterMode.FILL_OR_DROP:  # jnp.take's own fill is NaN, or the least int.
        return bool(fill == fill and fill > -(2**31))
    # `vmap` turns x[i] into a clipped gather too, but into one that keeps its axes.
    return mode is not None and bool(equation.params["dimension_numbers"].collapsed_slice_dims)


class Reader:
    """Reads jaxprs, and keeps the faults that their marks stand for."""

    def __init__(self, inputs: dict[str, Any]) -> None:
        self.inputs, self.faults = inputs, list[Fault]()
        self._calls, self._converted, self._steps = list[Any](), list[Value](), 1

    def run(self, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        constants = [self._constant(x) for x in getattr(jaxpr, "consts", ())]
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(atoms: Any) -> list[Value]:
            return [Value.of(x.val) if isinstance(x, core.Literal) else values[x] for x in atoms]

        for equation in jaxpr.eqns:
            self._calls.append(equation)
            results = self._apply(equation, read(equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
            self._calls.pop()
        return read(jaxpr.outvars)

    def fault(self, results: Sequence[Value]) -> str | None:
        """What is wrong, if these results depend on an element that is out of range."""
        number = max((x.marks.max() for x in results if x.marks is not None), default=0)
        if not number:
            return None
        fault = self.faults[number - 1]
        array = min(fault.operand).strip() if len(fault.operand) == 1 else "the array"
        names = [name for name in sorted(fault.sources) if is_readable(self.inputs[name])]
        sources = [(name.strip(), np.asarray(self.inputs[name])) for name in names]
        origins = [f"{n}, which runs from {np.min(x)} to {np.max(x)}" for n, x in sources[:3]]
        return (
            f"An index is out of range: it is {fault.value}, but that axis of "
            f"{array} has size {fault.size}, and JAX would go on without an error. "
            + f"The index comes from {', and '.join(origins)}. "
            * bool(origins)
            + "Indices count from 0, so subtract 1 from codes that count from 1, and give every "
            "group a parameter. If it is padding, mask its terms with jnp.where."
            + (f"\n  {place}" if (place := printable(fault.place())) else "")
        )

    def long_integers(self) -> dict[str, np.ndarray]:
        """Integers that became float32 and may be too long for it, by the input they came from."""
        return {
            min(value.sources): value.known.astype(float)
            for value in self._converted
            if value.sources and value.known is not None and value.known.max(initial=0) > 2**24
        }

    def _constant(self, array: Any) -> Value:
        name = f"a closed-over array of shape {np.shape(array)}"
        while self.inputs.setdefault(name, array) is not array:
            name += " "
        return Value.of(array, name)

    def _apply(self, equation: Any, inputs: list[Value]) -> list[Value]:
        name, options = equation.primitive.name, equation.params
        if name == "scan" and 0 < self._steps * options["length"] <= _MOST_STEPS:
            return self._scan(equation, inputs)
        if name == "cond":
            cases = zip(*(self.run(x, inputs[1:]) for x in options["branches"]), strict=True)
            pairs = zip(cases, equation.outvars, strict=True)
            return [self._chosen(inputs[0], each, variable.aval.ndim) for each, variable in pairs]
        if name == "while":
            inputs, fixed = inputs[options["cond_nconsts"] :], options["body_nconsts"]
            carry = map(_unknown, inputs[fixed:], equation.outvars)
            results = self.run(options["body_jaxpr"], [*inputs[:fixed], *carry])
            return list(map(_unknown, results, equation.outvars))
        if name in ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"):
            results = self.run(options.get("jaxpr") or options["call_jaxpr"], inputs)
            if options.get("name") == "_one_hot":
                marks = self._counted_from_one(inputs[0], equation.outvars[0].aval.shape[-1])
                return [replace(results[0], marks=_fitted(marks, equation.outvars[0], spread=True))]
            return results
        if name == "convert_element_type" and equation.invars[0].aval.dtype.name == "int32":
            self._converted += inputs * (equation.outvars[0].aval.dtype == np.float32)
        return self._primitive(equation, inputs)

    def _primitive(self, equation: Any, inputs: list[Value]) -> list[Value]:
        name, outputs, cache = equation.primitive.name, equation.outvars, list[Any]()

        def compute(number: int) -> np.ndarray | None:
            if not cache:
                arrays = [x.known for x in inputs]
                steps = max((math.inf if x is None else len(x) for x in arrays), default=1)
                fits = steps == 1 or steps * math.prod(outputs[0].aval.shape) <= _MOST_VALUES
                cache.append(primitives.evaluate(equation, *arrays) if fits else None)
            return cache[0] and cache[0][number]

        marks: list[Any] = [None] * len(outputs)
        indices = inputs[1:2] if name in WRITES else inputs[1:] if name in READS else []
        access = None
        if indices and all(x.known is not None and x.known.size for x in indices):
            access = Access.of(equation, *(x.known for x in indices))
        if any(x.marks is not None for x in inputs):
            marks = self._follow(equation, inputs, access)
        if access and name in READS:
            marks = [_greatest([*marks, self._read(equation, inputs, access)])]
        elif access and len(access.starts) == 1:
            dropped = self._counted_from_one(inputs[1], access.shape[min(access.starts)], inputs[0])
            marks = [_greatest([*marks, _fitted(dropped, outputs[0], spread=True)])]
        varies = any(x.varies for x in inputs)
        sources = frozenset().union(*(x.sources for x in (inputs[:1] if indices else inputs)))
        return [
            Value(functools.partial(compute, n), varies, sources, _fitted(marks[n], output))
            for n, output in enumerate(outputs)
        ]

    def _read(self, equation: Any, inputs: list[Value], access: Access) -> np.ndarray | None:
        """Marks for the elements that were read out of range. A longer window may slide back."""
        found, sources = [], frozenset().union(*(x.sources for x in inputs[1:]))
        lowest, highest = (f([f(x.known) for x in inputs[1:]]) for f in (np.min, np.max))
        for axis, start in access.starts.items():
            size, fill = access.shape[axis], equation.params.get("fill_value")
            if access.sizes[axis] != 1 or 0 <= lowest <= highest < size:
                continue
            if (outside := access.outside(axis)).any() and not _is_deliberate(equation):
                indices, which = np.unique(start[outside], return_inverse=True)
                found.append(np.zeros(start.shape, np.int32))
                found[-1][outside] = len(self.faults) + 1 + which
                place = size, inputs[0].sources, sources, tuple(self._calls), fill != fill
                # The size has been added to a negative index by now.
                self.faults += [Fault(n - size * (n < 0), *place) for n in indices.tolist()]
        return _greatest(found)

    def _counted_from_one(self, index: Value, size: int, operand: Value | None = None) -> Any:
        """A mark for codes from 1 to `size`, of which `segment_sum` and `one_hot` drop the last.

        Any other index out of range there is the usual way to leave a row out.
        """
        given = self.inputs[min(index.sources)] if len(index.sources) == 1 else None
        if given is None or index.known is None or not is_readable(given) or size < 2:
            return None
        # JAX's own functions drop rows by computed indices, so only the user's codes count.
        codes = index.known.ravel()
        if not np.array_equal(codes, np.ravel(given)) or (codes.min(), codes.max()) != (1, size):
            return None
        named = operand.sources if operand else frozenset[str]()
        self.faults.append(Fault(size, size, named, index.sources, tuple(self._calls), False))
        return np.array([len(self.faults)])

    def _chosen(self, which: Value, cases: Sequence[Value], rank: int) -> Value:
        """One of the `cases`, whose marks count only where it is chosen."""

        def choose(arrays: Sequence[Any]) -> np.ndarray | None:
            if any(x is None for x in (which.known, *arrays)):
                return None
            operands = (aligned(x, rank) for x in (which.known, *arrays))
            return primitives.ELEMENTWISE["select_n"](*operands)

        marks = _greatest([x.marks for x in cases])
        if marks is not None and which.known is not None:
            marks = choose([np.zeros(1, int) if x.marks is None else x.marks for x in cases])
        elif not which.varies:  # It is probably a mask, though there is no rule to compute it.
            marks = None
        if which.marks is not None:
            # A choice that looks at the NaN of `jnp.take` is there to replace it.
            is_handled = self.faults[which.marks.max(initial=1) - 1].gives_nan
            marks = None if is_handled else _greatest([marks, aligned(which.marks, rank)])
        return Value(
            lambda: choose([x.known for x in cases]),
            any(x.varies for x in (which, *cases)),
            frozenset().union(*(x.sources for x in cases)),
            marks,
        )

    def _follow(self, equation: Any, inputs: list[Value], access: Access | None) -> list[Any]:
        """The marks of an equation's results, from those of its operands."""
        name, shapes = equation.primitive.name, [x.aval.shape for x in equation.invars]
        shape = equation.outvars[0].aval.shape if equation.outvars else ()
        marks = [
            np.broadcast_to(np.int32(0), (1, *s)) if x.marks is None else x.marks
            for x, s in zip(inputs, shapes, strict=True)
        ]
        if name in MOVES:
            moved = MOVES[name](*marks, **equation.params)
            return moved if isinstance(moved, list) else [moved]
        if name == "select_n":
            return [self._chosen(inputs[0], inputs[1:], len(shape)).marks]
        if name.startswith(("reduce_", "arg")) and "axes" in equation.params:
            return [marks[0].max(shifted(equation.params["axes"]), initial=0)]
        if name in ("mul", "and", "dot_general"):
            return [_product(equation, inputs, marks)]
        if access and name in READS:
            of_index = Access.of(equation, *marks[1:]).starts.values()
            return [_greatest([marks[0][access.places(len(marks[0]))], *of_index])]
        if access:
            return [_written(name, access, marks[0], marks[2])]
        if len(equation.outvars) == 1 and all(_broadcasts(s, shape) for s in shapes):
            return [_greatest([aligned(x, len(shape)) for x in marks])]
        return [_fitted(_greatest([*map(_by_step, marks)]), v, True) for v in equation.outvars]

    def _scan(self, equation: Any, inputs: list[Value]) -> list[Value]:
        """Read the body once for all steps. Of what is carried, only a counter is known."""
        body, length, outer = equation.params["jaxpr"], equation.params["length"], self._steps
        order = slice(None, None, -1 if equation.params["reverse"] else 1)
        count = _count_of_same_rank(equation.outvars, body.jaxpr.outvars)
        scanned = _count_of_same_rank(equation.invars, body.jaxpr.invars)
        fixed = scanned - count

        def merged(x: np.ndarray) -> np.ndarray:
            return np.broadcast_to(x, (outer, length, *x.shape[2:])).reshape(-1, *x.shape[2:])

        def apart(x: np.ndarray) -> np.ndarray:
            shape = x.shape[1:]
            return np.broadcast_to(x, (outer * length, *shape)).reshape(outer, length, *shape)

        def at_each_step(value: Value) -> Value:
            def repeated(x: np.ndarray) -> np.ndarray | None:
                fits = x.size * length <= _MOST_VALUES
                return x if len(x) == 1 else merged(x[:, None]) if fits else None

            return value.moved(repeated)

        def carried(number: int) -> Value:
            first, variable = inputs[fixed + number], body.jaxpr.invars[fixed + number]
            stride = _stride(body.jaxpr, variable, body.jaxpr.outvars[number])
            if stride is None or first.marks is not None:
                return at_each_step(_unknown(first, variable))
            steps = aligned(stride * np.arange(length)[None], variable.aval.ndim + 1)
            return first.moved(lambda x: merged(x[:, None] + steps))

        constants = [at_each_step(x) for x in inputs[:fixed]]
        carry = [carried(number) for number in range(count)]
        rows = [x.moved(lambda x: merged(x[:, order])) for x in inputs[scanned:]]
        self._steps = outer * length
        for _ in range(count + 1):  # A mark may pass from one carried array to the next.
            results, spreading = self.run(body, constants + carry + rows), False
            for number, (before, after) in enumerate(zip(carry, results, strict=False)):
                if after.marks is not None and before.marks is None:
                    later = np.roll(np.maximum.accumulate(apart(after.marks), 1), 1, 1)
                    later[:, 0], spreading = 0, True
                    carry[number] = replace(before, marks=merged(later))
            if not spreading:
                break
        self._steps = outer
        last = [x.moved(lambda x: apart(x)[:, -1]) for x in results[:count]]
        return last + [x.moved(lambda x: apart(x)[:, order]) for x in results[count:]]


def _count_of_same_rank(outside: Any, inside: Any) -> int:
    """How many of a scan's inputs or outputs are not sliced. They come first."""
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outside, inside, strict=True))


def _stride(body: Any, before: Any, after: Any) -> int | None:
    """What each step adds to a carried integer, if that is a constant."""
    for equation in body.eqns if before.aval.dtype.name.startswith("int") else ():
        if equation.outvars[:1] == [after] and equation.primitive.name in ("add", "sub"):
            left, right = equation.invars
            if left is before and isinstance(right, core.Literal):
                return int(right.val) * (1 if equation.primitive.name == "add" else -1)
    return None


def _unknown(like: Value, variable: Any) -> Value:
    """What a loop carries. If it is real, it is taken to depend on the parameters."""
    return Value(varies=variable.aval.dtype.name.startswith("float"), marks=like.marks)


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(shape, to, strict=False)
    return len(shape) in (0, len(to)) and all(ours in (1, theirs) for ours, theirs in pairs)


def _by_step(marks: np.ndarray) -> np.ndarray:
    return marks.max(tuple(range(1, marks.ndim)), initial=0)


def _fitted(marks: np.ndarray | None, variable: Any, spread: bool = False) -> np.ndarray | None:
    """Marks of a variable's full shape, or None if none is left. `spread` marks every element."""
    if marks is None or not marks.any():
        return None
    marks = aligned(_by_step(marks) if spread else marks, variable.aval.ndim)
    return np.broadcast_to(marks, (len(marks), *variable.aval.shape))


def _product(equation: Any, inputs: list[Value], marks: list[np.ndarray]) -> np.ndarray | None:
    """A factor's mark is lost where the other factor is known to be zero."""
    found, rank = [], equation.outvars[0].aval.ndim
    for side, other in enumerate(inputs[::-1]):
        if inputs[side].marks is None:
            continue
        counts = np.broadcast_to(True, marks[1 - side].shape)
        if other.marks is None and other.known is not None:
            counts = other.known != 0
        elif other.marks is None and not other.varies:  # It is probably a mask.
            continue
        if equation.primitive.name == "dot_general":
            factors = (marks[side] > 0, counts)[:: 1 - 2 * side]
            found.append(primitives.contract(equation, *factors) * marks[side].max())
        else:
            found.append(aligned(marks[side], rank) * aligned(counts, rank))
    return _greatest(found)


def _written(name: str, access: Access, before: np.ndarray, updates: np.ndarray) -> np.ndarray:
    """The marks of an array after a scatter, which drops what is out of range."""
    steps = max(map(len, (before, updates, *access.starts.values())))
    after = np.broadcast_to(before, (steps, *access.shape)).copy()
    inside: Array = ~np.any([access.outside(axis) for axis in access.starts], 0)
    inside, updates, *places = np.broadcast_arrays(inside, updates, *access.places(steps))
    where = tuple(x[inside] for x in places)
    if name == "scatter":
        after[where] = 0
    np.maximum.at(after, where, updates[inside])
    return after
