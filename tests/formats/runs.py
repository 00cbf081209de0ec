"""The settings of the stored CPC runs, which the writer and the tests share."""

import sys
from unittest import mock

import pytest

from jaxcpc.cli import main

KINDS = ("audio", "image", "text")
SETTINGS = {"steps": 30, "batch_size": 4, "learning_rate": 0.01, "validation": 0.25}
STOPPED_AT = 10


def command(*arguments):
    """Run the `jaxcpc` command in this process."""
    with (
        mock.patch.object(sys, "argv", ["jaxcpc", *map(str, arguments)]),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    assert ended.value.code == 0
