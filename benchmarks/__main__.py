"""Run ours and the peers in fresh processes, and write JSON, tables and a plot.

Results gather in --out job by job, so the same command resumes a run. The exit status is 1 when a
run of ours fails its accuracy gate. `python -m benchmarks run NAME` runs one slice alone, with
options of its own that `--help` after it lists. For a short visit to a GPU or a TPU, see
`python -m benchmarks accelerator --help`.
"""

import argparse
import math
import runpy
import signal
import sys
import time
from pathlib import Path

from benchmarks.accelerator import command as accelerator
from benchmarks.bayes.sampling import hierarchies, schedule, sources
from benchmarks.suite import machine, results, slices
from benchmarks.suite.options import Options

_METRICS = ["diagonal", "dense", "low_rank"]
_SLICES = ["sampling", *slices.MODULES]
_DEFAULTS = {
    "full": {
        "slices": ["sampling", *slices.SPEED],
        "posteriors": [n for n in sources.NAMES if n not in ("funnel", *hierarchies.FURTHER)],
        "libraries": [*schedule.METRICS],
        "seeds": 3,
    },
    "quick": {
        "slices": ["sampling", *slices.QUICK],
        "posteriors": ["eight_schools", "autoregression", "kid_scores", "hierarchical"],
        "libraries": ["jaxbayes", "numpyro", "blackjax"],
        "seeds": 1,
    },
    "smoke": {
        "slices": ["sampling"],
        "posteriors": ["eight_schools"],
        "libraries": ["jaxbayes", "numpyro"],
        "seeds": 1,
        "metrics": ["diagonal"],
    },
}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("slices", nargs="*", metavar="SLICE", help=f"run only these: {', '.join(_SLICES)}")
    add("--out", type=Path, help="the results folder (default: out/benchmarks/MODE)")
    add(
        "--data", type=Path, help="a folder of data sets or a posteriordb clone (default: simulate)"
    )
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--quick", action="store_true", help="a part of the suite, in under ten minutes")
    mode("--smoke", action="store_true", help="the smallest slice, for correctness only")
    add("--again", nargs="+", default=[], choices=[*schedule.METRICS, *slices.MODULES],
        metavar="NAME", help="first delete the results of these libraries or slices")  # fmt: skip
    add("--stop-after", type=float, default=math.inf, metavar="SECONDS",
        help="start no job after this long; 0 only rewrites the report")  # fmt: skip
    add = parser.add_argument_group("sampling").add_argument
    add(
        "--posteriors",
        nargs="+",
        choices=sources.NAMES,
        metavar="NAME",
        help=", ".join(sources.NAMES),
    )
    add("--libraries", nargs="+", choices=[*schedule.METRICS])
    add("--metrics", nargs="+", choices=_METRICS, help="the peers' metrics to try (default: all)")
    add("--every-metric", action="store_true", help="also those that lose by far, on every seed")
    add("--seeds", type=_count, help="how many (default: 3)")
    add("--draws", type=_count, default=1000, help="for each of four chains")
    add("--float32", action="store_true", help="for the JAX samplers; the default only on a TPU")
    add(
        "--chain-method",
        choices=["devices", "vmap"],
        help="of JAX peers (default: devices on a CPU)",
    )
    add("--limit", type=_count, default=600, metavar="SECONDS", help="for one run")
    add("--only-compile", action="store_true", help="compile for nutpie and Stan, and time no run")
    return parser


def main(arguments: list[str] | None = None) -> int:
    """Run the suite, and return the exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["accelerator"]:
        return accelerator.main(arguments[1:])
    parser = _parser()
    if arguments[:1] == ["run"]:
        if len(arguments) < 2 or arguments[1] not in slices.MODULES:
            parser.error(f"run needs one of these names: {', '.join(slices.MODULES)}.")
        sys.argv = arguments[1:]
        runpy.run_module(slices.MODULES[arguments[1]], run_name="__main__", alter_sys=True)
        return 0
    given = parser.parse_args(arguments)
    mode = "smoke" if given.smoke else "quick" if given.quick else "full"
    for name, value in ({"metrics": _METRICS} | _DEFAULTS[mode]).items():
        setattr(given, name, getattr(given, name) or value)
    if "accelerator" in given.slices:
        parser.error("accelerator is a command of its own, and its options must follow it.")
    if unknown := set(given.slices) - set(_SLICES):
        parser.error(f"there is no slice {min(unknown)!r}. Choose from {', '.join(_SLICES)}.")
    if given.data and not given.data.is_dir():
        parser.error(f"--data {given.data} is not a folder.")
    try:
        return _run(given, (given.out or Path("out", "benchmarks", mode)).resolve())
    except (ValueError, OSError) as error:
        parser.error(str(error))


def _run(given: argparse.Namespace, out: Path) -> int:
    deadline = time.monotonic() + given.stop_after
    data = given.data and given.data.resolve()
    if "sampling" in given.slices:  # Refuse a wrong folder before anything is written.
        sources.load(given.posteriors[0], data)
    hardware = machine.hardware()
    fields = vars(given) | {"out": out, "data": data, "deadline": deadline}
    fields["float32"] |= hardware["backend"] == "tpu"
    fields["chain_method"] = given.chain_method or (
        "devices" if hardware["backend"] == "cpu" else "vmap"
    )
    if given.only_compile:
        fields["libraries"] = [name for name in given.libraries if name in schedule.COMPILED_APART]
    options = Options(**{name: fields[name] for name in Options._fields})
    settings = {name: fields[name] for name in ("draws", "float32", "chain_method", "quick")}
    settings["data"] = "real" if data else "simulated"
    results.open_folder(out, hardware | settings, machine.versions())
    for name in given.again:
        results.forget(out, name, options.posteriors)
    for name in given.slices:
        if name == "sampling":
            schedule.run(options)
        elif not options.only_compile:
            slices.run(name, options)
    wanted = given.libraries if "sampling" in given.slices else []
    skipped = {name: remedy for name in wanted if (remedy := schedule.missing(name))}
    text, sound = results.write_report(out, skipped)
    print(f"\n{text}\nThe results are in {out}.")
    return 0 if sound else 1


if __name__ == "__main__":
    # Leave by an exception, so that the job in hand is stopped too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    sys.exit(main())
