"""Parts that go wrong in each way, for the worker process to import."""

import os
import resource
import time
from pathlib import Path

from benchmarks.suite.files import read_json


def behave(scope, how):
    yield {"case": how, "passed": how != "wrong", "error": float("nan"), "process": os.getpid()}
    if how == "abort":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    if how == "hang":
        time.sleep(600)
    if how == "raise":
        raise RuntimeError("out of\nmemory")


def only_time(scope):
    yield {"case": "unchecked", "ms": 1.0}


def find_own_result(scope, file):
    yield {"case": "first"}
    while not read_json(Path(file))["parts"]["early"]["results"]:
        time.sleep(0.01)
    yield {"case": "second", "passed": True}
