"""The experiments by name, and running them."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import eigengossip as eg
from eigengossip.core.limits import choice, whole
from eigengossip.io.files import PathLike, write_csv
from eigengossip.paper import growth, language, sources, training
from eigengossip.paper.experiment import Reproduction, Runner
from eigengossip.problems.data.load import Data
from eigengossip.report.canvas import save

_COMPUTED = {"figure1": growth.figure1, "table1": growth.table1, "table2": growth.table2}
_FIGURE2 = partial(training.linear, "figure2", [eg.logistic, eg.ridge])
_FIGURE4 = partial(training.linear, "figure4", [eg.logistic])
#: Each experiment that trains on a data set, and the name of that.
_TRAINED: dict[str, tuple[Callable[..., Reproduction], str]] = {
    "figure2": (_FIGURE2, "mnist"),
    "figure3": (training.figure3, "fashion-mnist"),
    "figure4": (_FIGURE4, "cifar10"),
    "figure4-stable": (partial(_FIGURE4, variant="stable"), "cifar10"),
    "converse": (training.converse, "mnist"),
    "figure2-scaled": (partial(_FIGURE2, variant="scaled"), "mnist"),
    "figure4-scaled": (partial(_FIGURE4, variant="scaled"), "cifar10"),
}
#: What ``all`` runs.
NAMES = (*_COMPUTED, *(name for name in _TRAINED if not name.endswith("scaled")), "language")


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
    known = list(dict.fromkeys([*NAMES, *_TRAINED]))
    listed = {choice("experiment", name, [*known, "all"]) for name in asked}
    chosen = [name for name in known if name in listed or ("all" in listed and name in NAMES)]
    folder, threads = Path(out).expanduser(), None if threads is None else whole("threads", threads)

    # Whatever is missing should show now, not after an hour.
    loaded = sources.load({_TRAINED[name][1] for name in chosen if name in _TRAINED}, data, quick)
    if {"figure3", "language"} & {*chosen}:
        from eigengossip.torch import lenet

        if "figure3" in chosen:
            lenet(loaded["fashion-mnist"])

    runner, results = Runner(folder / "sweeps", quick, threads, progress or (lambda *_: None)), {}
    for name in chosen:
        if name in _COMPUTED:
            result = _COMPUTED[name]()
        elif name == "language":
            result = language.language(runner)
        else:
            experiment, dataset = _TRAINED[name]
            result = experiment(loaded[dataset], runner)
        results[name] = result
        write_csv(folder / f"{name}.csv", list(result.rows[0]), map(dict.values, result.rows))
        for suffix in ("png", "pdf"):
            save(result.figure, folder / f"{name}.{suffix}")
    return results
