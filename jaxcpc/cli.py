"""The `jaxcpc` command. JAX is imported inside the commands, so that `--help` answers at once."""

import contextlib
import csv
import enum
import importlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import jaxcpc
from jaxcpc.training import kinds

app = typer.Typer(
    help="Learn features from unlabelled files by Contrastive Predictive Coding.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


Kind = enum.StrEnum("Kind", kinds.NAMES)  # type: ignore[misc]
Data = Annotated[Path, Argument(metavar="DATA", help="A file, or a folder searched in depth.")]
RunPath = Annotated[Path, Argument(metavar="RUN", help="A folder that `jaxcpc train` wrote.")]
Encoding = Annotated[
    str | None,
    Option(help="Of text files and tables, such as cp1251. Default: Unicode, or Windows-1252."),
]
Best = Annotated[bool, Option(help="Use the checkpoint that --keep-best kept.")]
Plot = Annotated[Path | None, Option(help="Also draw the features to this PNG, PDF or SVG file.")]


@app.command()
def train(
    kind: Kind,
    data: Data,
    out: Annotated[Path, Option(help="A new folder for the run, or its own folder to resume.")],
    preset: Annotated[
        str | None, Option(help="base, tiny, small, v1 or v2. Default: what suits the files.")
    ] = None,
    steps: Annotated[int | None, Option(min=1, help="In all. Default: the preset's.")] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="For weights and data order.")] = 0,
    negatives: Annotated[
        str | None,
        Option(help="batch, same-example, other-examples, same-group, or how many to sample."),
    ] = None,
    groups: Annotated[
        Path | None, Option(help="A table of files and groups. Default: each file's top folder.")
    ] = None,
    validation: Annotated[str, Option(help="The share to hold out, or other data.")] = "0.05",
    batch_size: Annotated[int | None, Option(min=1, help="Over all devices.")] = None,
    window: Annotated[int | None, Option(min=1, help="Time steps of an example.")] = None,
    learning_rate: Annotated[float | None, Option(help="Default: the preset's.")] = None,
    schedule: Annotated[str, Option(help="cosine or constant.")] = "cosine",
    clip: Annotated[float, Option(help="The largest gradient norm; 0 for none.")] = 1.0,
    weight_decay: Annotated[float | None, Option(help="AdamW's.")] = None,
    dtype: Annotated[str, Option(help="float32 or bfloat16.")] = "float32",
    checkpoint_every: Annotated[int | None, Option(min=1, help="Steps. Default: 30 s.")] = None,
    distributed: Annotated[bool, Option(help="Call jax.distributed.initialize() first.")] = False,
    encoding: Encoding = None,
    chunk_size: Annotated[
        int | None, Option(min=1, help="Examples to encode at a time, to save memory.")
    ] = None,
    keep_best: Annotated[bool, Option(help="Also keep the best validated checkpoint.")] = False,
    tensorboard: Annotated[Path | None, Option(help="A folder for TensorBoard logs.")] = None,
    columns: Annotated[str | None, Option(help="Of sequences: the signals, as a,b,c.")] = None,
    ignore: Annotated[str | None, Option(help="Of sequences: columns to leave out.")] = None,
    stride: Annotated[int | None, Option(min=1, help="Of sequences: rows a latent.")] = None,
) -> None:
    """Train on unlabelled files. Run the same command again to resume, or with more --steps."""
    with _plain_messages():
        import jax

        if distributed:
            jax.distributed.initialize()
        from jaxcpc.models.objective import check_negatives
        from jaxcpc.training.checkpoints import saved_steps
        from jaxcpc.training.folder import RunFolder
        from jaxcpc.training.inputs import model_for_files

        rule: str | int | None = None
        if negatives is not None:
            rule = int(negatives) if negatives.isdecimal() else negatives.replace("-", "_")
            check_negatives(rule)
        folder = RunFolder(out)
        model, source = model_for_files(
            kind.value, data, preset or folder.preset(), seed, folder.reading(encoding),
            columns=_titles(columns), ignore=_titles(ignore), stride=stride,
        )  # fmt: skip
        arguments, grouped = model.arguments() or {}, groups or rule == "same_group"
        title = f"{type(model).__name__} {arguments.get('preset', 'small')}"
        _say(f"Training {title} on {len(source.names)} file(s).")
        if "columns" in arguments:
            _say(f"Signals: {', '.join(arguments['columns'])}. Use --columns to choose others.")
        saved_before = saved_steps(folder.checkpoints)
        run = jaxcpc.train(
            jax.random.key(seed), model, source, steps=steps, batch_size=batch_size, window=window,
            negatives=rule, validation=_share_or_path(validation), learning_rate=learning_rate,
            groups=_groups(source.names, groups, encoding) if grouped else None,
            schedule=schedule, clip=clip or None, weight_decay=weight_decay, dtype=dtype,
            checkpoint=out, checkpoint_every=checkpoint_every, progress=True, encoding=encoding,
            chunk_size=chunk_size, keep_best=keep_best, tensorboard=tensorboard,
        )  # fmt: skip
        if jax.process_index() == 0:
            # A finished run is only read, so its folder may be read-only.
            if saved_steps(folder.checkpoints) != saved_before:
                with contextlib.suppress(ImportError):
                    _save_plot(run.plot(), folder.path / "curves.png")
            _say(*repr(run).splitlines(), f"Saved in {out}.{_count_damaged(run.damaged)}")


@app.command()
def embed(
    run: RunPath,
    data: Data,
    out: Annotated[Path, Option(help="The .npz file to write: `names` and `features`.")],
    plot: Plot = None,
    encoding: Encoding = None,
    best: Best = False,
    frames: Annotated[bool, Option(help="Write a vector for each frame of each file.")] = False,
) -> None:
    """Write one row of features for each file, in sorted order.

    With --frames, the file holds `frames` and `starts` in place of `features`, and the vectors of
    names[i] are frames[starts[i]:starts[i + 1]].
    """
    with _plain_messages():
        import numpy as np

        from jaxcpc.training.files import atomic

        if frames and plot:
            raise ValueError("--plot draws one vector for each file. Leave out --frames or --plot.")
        _check_output(out, (".npz",))
        _check_output(plot, _PICTURES)
        result = jaxcpc.embed(jaxcpc.load(run, best=best), data, encoding=encoding, frames=frames)
        table = np.concatenate(result.features) if frames else result.features
        arrays: dict[str, Any] = {"features": table}
        if frames:
            arrays = {"frames": table, "starts": np.cumsum([0, *map(len, result.features)])}
        with atomic(out) as file:
            names, damaged = np.array(result.names), np.array(sorted(result.damaged), str)
            np.savez(file, names=names, **arrays, damaged=damaged, version=1)
        if plot:
            folders = [name.partition("/")[0] if "/" in name else "." for name in result.names]
            _save_plot(result.plot(folders if len(set(folders)) > 1 else None), plot)
        rows, width = table.shape
        _say(f"Wrote {rows} rows of {width} features to {out}.{_count_damaged(result.damaged)}")


@app.command()
def probe(
    run: RunPath,
    data: Data,
    labels: Annotated[Path, Option(help="A CSV table of file names and labels.")],
    column: Annotated[str | None, Option(help="The title of the labels' column.")] = None,
    plot: Plot = None,
    encoding: Encoding = None,
    best: Best = False,
) -> None:
    """Score a linear classifier on the features, beside the untrained network's.

    A column titled `split` marks rows as train or test. Without it, five-fold cross-validation.
    """
    with _plain_messages():
        import numpy as np
        from flax import nnx

        from jaxcpc.data.labels import read_labels
        from jaxcpc.data.source import Reading
        from jaxcpc.training.folder import RunFolder
        from jaxcpc.training.inputs import open_data
        from jaxcpc.training.loading import untrained

        _check_output(plot, _PICTURES)
        model, baseline = jaxcpc.load(run, best=best), untrained(RunFolder(run))
        nnx.update(baseline, nnx.state(model, nnx.Not(nnx.Param)))  # The data's scales.
        source = open_data(model, data, reading=Reading(encoding))
        table = read_labels(labels, source.names, column, encoding)
        if table.is_test is not None and len(set(table.is_test)) < 2:
            raise ValueError(f"The split column of {labels} needs both train and test rows.")
        wanted = {source.names[row]: index for index, row in enumerate(table.rows)}
        lines = []
        for title, network in (("trained", model), ("untrained", baseline)):
            result = jaxcpc.embed(network, source)
            rows = [row for row, name in enumerate(result.names) if name in wanted]
            places = [wanted[result.names[row]] for row in rows]
            features, truth = result.features[rows], np.array(table.labels)[places]
            if plot and network is model:
                _save_plot(result._replace(features=features).plot(truth), plot)
            if table.is_test is None:
                score, tested = jaxcpc.probe(features, truth), truth
            else:
                test = np.array(table.is_test)[places]
                score = jaxcpc.probe(features[~test], truth[~test], features[test], truth[test])
                tested = truth[test]
            lines.append(f"{title:<16}{score.accuracy:7.1%} ± {score.standard_error:.1%}")
        commonest = np.unique(tested, return_counts=True)[1].max() / len(tested)
        method = "five-fold cross-validation" if table.is_test is None else f"{len(tested)} to test"
        _say(
            f"{len(rows)} of {len(result.names)} files labelled, {len(set(truth))} classes, "
            f"{method}.{_count_damaged(result.damaged)}",
            f"{'features':<16}accuracy",
            *lines,
            f"{'commonest class':<16}{commonest:7.1%}",
        )


@app.command()
def export(
    run: RunPath,
    out: Annotated[Path, Option(help="A new folder for the program and the weights.")],
    best: Best = False,
) -> None:
    """Write the weights as safetensors, and a jax.export program for any batch size."""
    with _plain_messages():
        from jaxcpc.evaluation import export

        accepted = export.export(jaxcpc.load(run, best=best), out)
        _say(f"Wrote {', '.join(export.FILES)} to {out}. The program takes {accepted}.")


def main() -> None:
    """The entry point."""
    app(prog_name="jaxcpc")


_PICTURES = (".png", ".pdf", ".svg")


def _share_or_path(text: str) -> float | Path:
    try:
        return float(text)
    except ValueError:
        return Path(text)


def _titles(text: str | None) -> list[str] | None:
    """Split as a line of CSV is, so that a title with a comma can be quoted."""
    return None if text is None else next(csv.reader([text], skipinitialspace=True))


def _groups(names: list[str], table: Path | None, encoding: str | None) -> list[str]:
    from jaxcpc.data.labels import read_labels

    if table is None:
        if loose := [name for name in names if "/" not in name]:
            raise ValueError(
                f"{loose[0]!r} has no group. Put each group in a folder, or pass --groups FILE.csv."
            )
        return [name.partition("/")[0] for name in names]
    found = read_labels(table, names, encoding=encoding)
    if missing := sorted(set(range(len(names))) - set(found.rows)):
        raise ValueError(f"{table} has no group for {len(missing)} file(s): {names[missing[0]]!r}.")
    return found.labels


def _check_output(path: Path | None, endings: tuple[str, ...]) -> None:
    """Refuse before the work, not after it."""
    from jaxcpc.training.files import local_path

    if path is None:
        return
    if path.suffix.lower() not in endings or path.is_dir():
        raise ValueError(f"{path} must be a file name ending in {' or '.join(endings)}.")
    if endings is _PICTURES:
        from jaxcpc.training.run import new_figure

        new_figure(1, 1)
    local_path(path).parent.mkdir(parents=True, exist_ok=True)


def _save_plot(figure: Any, path: Path) -> None:
    from jaxcpc.training.files import atomic

    with atomic(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)


def _count_damaged(damaged: dict[str, str]) -> str:
    return f" {len(damaged)} unreadable file(s) left out." if damaged else ""


def _say(*lines: str, error: bool = False) -> None:
    from jaxcpc.data.source import printable

    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)
    stream.flush()


@contextlib.contextmanager
def _plain_messages() -> Iterator[None]:
    """Warnings and expected errors, without a traceback."""

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        _say(*f"Warning: {message}".splitlines(), error=True)

    with warnings.catch_warnings():
        warnings.showwarning = show
        for category in (jaxcpc.DataWarning, jaxcpc.TrainingWarning):
            warnings.simplefilter("always", category)
        try:
            importlib.import_module("jaxcpc.versions")
            yield
        except (OSError, ValueError, FloatingPointError, ImportError) as error:
            _say(*f"Error: {error}".splitlines(), error=True)
            raise typer.Exit(1) from error
        except KeyboardInterrupt:
            _say("Stopped. The same `train` command resumes a run.", error=True)
            raise typer.Exit(130) from None
