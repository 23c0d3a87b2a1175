"""Jobs of sites whose checkpoints stand for those that users keep, on the public interface alone.

``python tests/stored_sites.py ARCHIVE.tar.xz`` writes them with the installed release. Do that once
for each new version of a format, and never write an archive again.
"""

import json
import sys
import tempfile
from itertools import product
from pathlib import Path

import cloudpickle
from jobs import on_sites
from stored import archive

#: At round 8, the second fragment's exchange has started and has not taken effect.
STOP, ROUNDS = 8, 17
STREAMED = "dsgd,every=4,outer=auto,compress=int4,fragments=2,delay=3"
KINDS = {"unlike": ["plain", "ddp", "fsdp"], "sharded": ["fsdp"] * 3}
CASES = list(product([STREAMED, "dsgd,every=4,outer=local,fragments=2,delay=3"], [False, True]))


def resumed(folder, kinds, stop):
    """Return, for each rank and case, the round that it resumed from and its model at ``stop``."""

    def work(site, _, sites):
        from site_jobs import advance, built

        import eigengossip.torch as egt

        found = []
        for number, (algorithm, survive) in enumerate(CASES):
            places = [address.replace(".1:", f".{number + 2}:") for address in sites]
            options = {"site": site, "sites": places, "survive": survive}
            model, optimizer = built(KINDS[kinds][site], "line:3", algorithm, **options)
            first = egt.load_checkpoint(own := folder / kinds / str(number), optimizer)
            found.append([first, advance(model, optimizer, site, stop - first).tolist()])
            egt.save_checkpoint(own, optimizer)
            with optimizer.averaged():
                optimizer.close()
        return found

    return on_sites(work, [1 if kind == "plain" else 2 for kind in KINDS[kinds]])


def write(folder):
    """Leave the checkpoints, and how the same release goes on from them."""
    endings = {}
    for kinds in KINDS:
        resumed(folder, kinds, STOP)
        with tempfile.TemporaryDirectory() as scratch:
            resumed(Path(scratch), kinds, STOP)
            endings[kinds] = resumed(Path(scratch), kinds, ROUNDS)
    (folder / "endings.json").write_text(json.dumps(endings))


if __name__ == "__main__":
    import stored_sites

    cloudpickle.register_pickle_by_value(stored_sites)
    archive(sys.argv[1], stored_sites.write)
