"""The experiments by name, and running them."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from eigengossip.core.limits import choice, whole
from eigengossip.io.files import PathLike, write_csv
from eigengossip.paper import growth, language, sources, training
from eigengossip.paper.result import Reproduction
from eigengossip.paper.runner import Runner
from eigengossip.problems.data.load import Data
from eigengossip.report.canvas import save

_COMPUTED = {"figure1": growth.figure1, "table1": growth.table1, "table2": growth.table2}
_TRAINED = {
    "figure2": (training.figure2, "mnist"),
    "figure3": (training.figure3, "fashion-mnist"),
    "figure4": (training.figure4, "cifar10"),
    "figure4-stable": (training.figure4_stable, "cifar10"),
    "converse": (training.converse, "mnist"),
}
NAMES = (*_COMPUTED, *_TRAINED, "language")
#: Run by name only, and not by ``all``.
_VARIANTS = {
    "figure2-scaled": (partial(training.figure2, scaled=True), "mnist"),
    "figure4-scaled": (partial(training.figure4, scaled=True), "cifar10"),
}


def reproduce(
    names: str | Iterable[str],
    out: PathLike,
    *,
    data: Data | list[Data] = None,
    quick: bool = False,
    threads: int | None = None,
    progress: Callable[[int, int, str], None] | None = None,
) -> dict[str, Reproduction]:
    """Run experiments of the paper, and write ``NAME.png``, ``NAME.pdf`` and ``NAME.csv`` for each.

    Parameters
    ----------
    names
        ``figure1`` to ``figure4``, ``figure4-stable``, ``table1``, ``table2``, ``converse``,
        ``language`` or ``all``, or several. ``all`` leaves out the variants ``figure2-scaled`` and
        ``figure4-scaled``.
    out
        A folder. Its subfolder ``sweeps`` keeps the runs, so a call that was stopped resumes.
    data
        Folders of MNIST, Fashion-MNIST or CIFAR-10, or folders of such folders, or any other data
        to train on instead. What they lack is downloaded, or is the embedded digits if ``quick``.
    quick
        Use fewer runs, rounds and examples. This shows that an experiment works, not what it finds.
    threads
        As for `simulate`.
    progress
        Called now and then with the rounds that are done, the rounds in all, and the sweep's name.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as out:
    ...     table = reproduce("table2", out)["table2"]
    >>> [row["printed"] for row in table.findings if row["verdict"] == "grows more slowly"]
    ['1']
    """
    asked = [names] if isinstance(names, str) else names
    listed = [choice("experiment", name, (*NAMES, *_VARIANTS, "all")) for name in asked]
    chosen = [name for name in NAMES if name in listed or "all" in listed]
    chosen += [name for name in _VARIANTS if name in listed]
    trained: dict[str, tuple[Callable[..., Reproduction], str]] = {**_TRAINED, **_VARIANTS}
    folder, threads = Path(out).expanduser(), None if threads is None else whole("threads", threads)

    # Whatever is missing should show now, not after an hour.
    loaded = sources.load({trained[name][1] for name in chosen if name in trained}, data, quick)
    if {"figure3", "language"} & {*chosen}:
        from eigengossip.torch import lenet

        if "figure3" in chosen:
            lenet(loaded["fashion-mnist"])

    runner, results = Runner(folder / "sweeps", quick, threads, progress), {}
    for name in chosen:
        if name in _COMPUTED:
            result = _COMPUTED[name]()
        elif name == "language":
            result = language.language(runner)
        else:
            experiment, dataset = trained[name]
            result = experiment(loaded[dataset], runner)
        results[name] = result
        write_csv(folder / f"{name}.csv", list(result.rows[0]), map(dict.values, result.rows))
        for suffix in ("png", "pdf"):
            save(result.figure, folder / f"{name}.{suffix}")
    return results
