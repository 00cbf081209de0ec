"""Enforce the array shapes that annotations state, and leave other annotations to mypy.

A full run-time type check would raise before the library's own errors for bad input could.
"""

import functools
import inspect

import jax
from jaxtyping import AbstractArray


def _is_shape(annotation):
    return isinstance(annotation, type) and issubclass(annotation, AbstractArray)


def check(function):
    signature = inspect.signature(function)
    shapes = {n: p.annotation for n, p in signature.parameters.items() if _is_shape(p.annotation)}
    if not shapes and not _is_shape(signature.return_annotation):
        return function

    def verify(name, value, shape):
        if isinstance(value, jax.Array) and not isinstance(value, shape):
            raise TypeError(f"{name} is {value.dtype}{list(value.shape)}, not {shape.__name__}")

    @functools.wraps(function)
    def checked(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            if name in shapes:
                verify(name, value, shapes[name])
        result = function(*args, **kwargs)
        if _is_shape(signature.return_annotation):
            verify("the result", result, signature.return_annotation)
        return result

    return checked
