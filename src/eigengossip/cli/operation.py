"""``eigengossip status`` and ``eigengossip merge``, which operate on a job."""

import math
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import eigengossip as eg
from eigengossip.cli import groups
from eigengossip.cli.output import notice, print_json, print_table, printable
from eigengossip.io.display import duration, figure
from eigengossip.io.files import strict_json

if TYPE_CHECKING:
    from eigengossip.runtime.status.job import JobStatus
    from eigengossip.runtime.status.parts import LinkStatus, SiteStatus

#: The exit status if a site needs attention.
UNHEALTHY = 3
_WATCH_SECONDS, _MOST_METRICS, _MOST_LINKS = 2.0, 3, 16
_asking = groups.panel("Asking")


def status(
    address: Annotated[str, typer.Argument(help="The HOST:PORT of any site that listens.")],
    *,
    watch: Annotated[bool, _asking("Ask again every 2 s, until Ctrl-C.", "--watch")] = False,
    timeout: Annotated[float, _asking("Seconds to wait for the answer.")] = 10.0,
    as_json: groups.Json = False,
) -> None:
    """Show how a running job is doing, and what slows it down.

    Example: `eigengossip status 127.0.0.1:29400 --watch`

    It needs the job's key. The exit status is 0 if all is well, 3 if a site needs attention,
    and 1 if the one that was asked gives no answer.
    """
    if not watch:
        job = eg.status(address, timeout=timeout)
        print_json(job.as_dict()) if as_json else _show(job)
        raise typer.Exit(0 if job.healthy else UNHEALTHY)
    for found in _watched(address, timeout):
        if sys.stdout.isatty() and not as_json:
            print("\x1b[H\x1b[J", end="")
        if isinstance(found, ConnectionError):
            notice(str(found), time.strftime("%X"))
        elif as_json:
            print(strict_json(found.as_dict(), indent=None))
        else:
            _show(found)
            print(f"\nAs of {time.strftime('%X')}.\n")
        sys.stdout.flush()


def merge(
    folders: Annotated[list[Path], typer.Argument(help="The sites' folders of checkpoints.")],
    *,
    out: Annotated[
        Path,
        groups.output("A .safetensors file, or a folder for from_pretrained.", "--out", "-o"),
    ],
    as_json: groups.Json = False,
) -> None:
    """Make one model from the sites' latest checkpoints. No site has to be running.

    Example: `eigengossip merge run-0 run-1 run-2 -o model.safetensors`

    A site that is over a tenth of the rounds behind, or has trained on its own, is left out.
    """
    from eigengossip.torch import merge

    found = merge(folders, out)
    for note in found.notes:
        notice(note)
    if as_json:
        print_json(asdict(found) | {"out": str(found.out)})
    else:
        fates = dict.fromkeys(found.merged, "merged") | dict.fromkeys(found.left_out, "left out")
        rows = [
            {"site": str(k), "is": fates.get(k, "missing"), "round": _count(found.rounds.get(k))}
            for k in sorted([*found.rounds, *found.missing])
        ]
        print_table(rows, labels=2)
    notice(str(found.out), "Saved")


def _watched(address: str, timeout: float) -> Iterator["JobStatus | ConnectionError"]:
    """Yield what the site says. While it is away, the others that listen are asked."""
    others: list[str] = []
    while True:
        found: JobStatus | ConnectionError | None = None
        for place in address, *others:
            try:
                found = eg.status(place, timeout=timeout)
            except ConnectionError as error:
                found = found or error
                continue
            others = [it.address for it in found.sites if it.address and it.state == "training"]
            break
        assert found
        yield found
        time.sleep(_WATCH_SECONDS)


def _show(job: "JobStatus") -> None:
    kind = "exact" if job.exact else "estimates"
    print(printable(f"{job.topology} with {job.algorithm}, as site {job.asked} sees it"))
    if not math.isnan(job.noise_gain):
        numbers = f"spectral gap {figure(job.spectral_gap)}, noise gain {figure(job.noise_gain)}"
        print(f"Among those present: {numbers} ({kind})")
    print()
    names = {name: None for it in job.sites for name in it.metrics}
    shown = sorted(names, key=lambda it: (it != "loss", "loss" not in it))[:_MOST_METRICS]
    print_table([_site_row(it, shown) for it in job.sites], labels=2)
    if job.links:
        print()
        slowest = sorted(job.links, key=lambda it: (math.isnan(it.rate), it.rate))[:_MOST_LINKS]
        print_table([_link_row(it) for it in job.links if it in slowest])
        more = f" These are the {_MOST_LINKS} slowest links." * (len(job.links) > _MOST_LINKS)
        print(f"Estimates. Drift is the relative distance between two models.{more}")
    print("", *map(printable, job.findings), sep="\n")


def _site_row(site: "SiteStatus", metrics: list[str]) -> dict[str, str]:
    saved = f"{_count(site.checkpoint_rounds)}, {duration(site.seconds_since_checkpoint)} ago"
    row = {
        "site": f"{site.site} {site.name or ''}".strip(),
        "state": site.state,
        "step": _count(site.rounds),
        "steps/s": figure(site.steps_per_second, digits=3),
        "waits": "-" if math.isnan(site.waiting) else f"{site.waiting:.0%}",
        "lr": figure(site.learning_rate, digits=3),
        "saved": "-" if site.checkpoint_rounds is None else saved,
    }
    for name in metrics:
        value = (
            str(site.metrics[name]) if name in site.not_finite else figure(site.metrics.get(name))
        )
        row[printable(name) + " " * (name in row)] = value
    return row


def _link_row(link: "LinkStatus") -> dict[str, str]:
    through = "" if link.relay is None else f", through {link.relay}"
    return {
        "link": "{} and {}".format(*link.sites) + through,
        "one way": duration(link.latency),
        "Mbit/s": figure(link.rate / 1e6, digits=3),
        "drift": figure(link.drift, digits=2),
    }


def _count(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"
