"""An hour of kills, a split, SIGTERM and two joins.

``python -m benchmarks.sites.soak FOLDER [MINUTES]``.

Each site runs ``examples/sites/pretrain.py`` behind a NAT, so it needs root. A site that ends early
gets its own command again. A step is padded to half a second. Undisturbed jobs of three and of four
sites then train on as many examples, and the models that ``merge`` makes of all are compared.
"""

import json
import os
import runpy
import secrets
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import transformers

from benchmarks.support.harness import print_table
from eigengossip.torch import merge

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tests"))
import nat  # noqa: E402

SITES = "203.0.113.5:29400", "203.0.113.6:41022", "-", "-", "-"
STEP_SECONDS, CONTEXT, BATCH, AWAY_SECONDS = 0.5, 64, 4, 20
#: The same for all jobs, as another warm-up alone moves this model's loss by several percent
WARMUP = 144
#: The share of the time at which something happens to a site. Site 0 lives throughout.
EVENTS = [
    *((0.08, "kill", 1), (0.16, "join", 3), (0.25, "kill", 2), (0.33, "cut", 1), (0.37, "heal", 1)),
    *((0.45, "term", 3), (0.53, "join", 4), (0.62, "kill", 4), (0.62, "kill", 1)),
    *((0.72, "term", 2), (0.82, "kill", 3)),
]


def prepare(folder):
    """Write a small model and a text, and return rows of another text."""
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=4, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [path.read_text("utf-8") for path in sources]
    (folder / "text").write_text("".join(it for k, it in enumerate(texts) if k % 10), "utf-8")
    held_out = torch.tensor(tokenizer("".join(texts[::10]))["input_ids"])
    return held_out.unfold(0, CONTEXT, 2 * CONTEXT)


def run_site(count, seconds, *arguments):
    """Run the example, with its steps padded and counted."""
    usual, began = transformers.Trainer.training_step, [0.0]

    def padded(*given, **more):
        time.sleep(max(0, began[0] + float(seconds) - time.monotonic()))
        began[0] = time.monotonic()
        with Path(count).open("a") as file:
            file.write(".")
        return usual(*given, **more)

    transformers.Trainer.training_step, sys.argv[1:] = padded, arguments
    runpy.run_path(str(ROOT / "examples/sites/pretrain.py"))


class Job:
    def __init__(self, folder, out, names, steps, seconds, first=3):
        self.out, self.names, self.running, self.due = folder / out, names, {}, {}
        flags = {"max_steps": steps, "learning_rate": 0.003, "warmup_steps": WARMUP}
        flags |= {"per_device_train_batch_size": BATCH, "context": CONTEXT, "logging_steps": 50}
        flags |= {"save_steps": 200, "save_total_limit": 2, "disable_tqdm": True, "use_cpu": True}
        self.arguments = [self.out / "steps", seconds, folder / "model", folder / "text"]
        self.arguments += [f"--{name}={value}" for name, value in flags.items()]
        self.out.mkdir()
        self.first, self.due = first, dict.fromkeys(range(first), 0)

    def within(self, site, *command):
        return ["ip", "netns", "exec", self.names[site], *map(str, command)]

    def supervise(self):
        """Start the sites that are due, and return whether any is yet to finish."""
        for site, process in list(self.running.items()):
            if process.poll() is not None and self.running.pop(site).returncode:
                print(f"Site {site} has ended with status {process.returncode}.", flush=True)
                self.due[site] = time.monotonic() + AWAY_SECONDS
        for site in [k for k, when in self.due.items() if when < time.monotonic()]:
            own = {"SITE": site, "SITES": ",".join(SITES[: max(self.first, site + 1)])}
            own |= {"LISTEN": ":29400"} if site == 1 else {}
            variables = os.environ | {f"EIGENGOSSIP_{key}": str(it) for key, it in own.items()}
            command = sys.executable, "-m", __spec__.name, "site", *self.arguments
            with (self.out / f"{site}.log").open("a") as log:
                self.running[site] = subprocess.Popen(
                    self.within(site, *command, f"--output_dir={self.out / str(site)}"),
                    **{"env": variables, "stdout": log, "stderr": log},
                )
            del self.due[site]
        return bool(self.running or self.due)

    def strike(self, kind, site):
        print(f"Site {site}: {kind}", flush=True)
        if kind == "join":
            self.due[site] = 0
        elif kind in ("kill", "term"):
            self.running[site].send_signal(signal.SIGKILL if kind == "kill" else signal.SIGTERM)
        else:  # Its packets go nowhere, and neither end is told.
            way = ["dev", "lo"] if kind == "cut" else ["via", f"10.9.{site}.1"]
            subprocess.run(self.within(site, "ip", "route", "replace", "default", *way), check=True)

    def look(self):
        """Ask for the status from behind a NAT, and return what site 0 holds."""
        command = self.within(2, sys.executable, "-m", "eigengossip", "status", SITES[0])
        with (self.out / "status.log").open("a") as log:
            subprocess.run(command, stdout=log, stderr=log, check=False)
        own = psutil.Process(self.running[0].pid)
        return own.memory_info().rss / 1e6, own.num_threads(), own.num_fds()

    def run(self, events=(), seconds=0):
        """Return what site 0 has held in each minute."""
        events, began, held = list(events), time.monotonic(), []
        try:
            while self.supervise():
                elapsed = time.monotonic() - began
                while events and elapsed > events[0][0] * seconds:
                    self.strike(*events.pop(0)[1:])
                if 0 in self.running and 60 * (len(held) + 1) < elapsed < seconds:
                    held.append(self.look())
                    (self.out / "held.json").write_text(json.dumps(held))
                time.sleep(0.5)
        finally:
            for process in self.running.values():
                process.kill()
        return np.array(held)

    @property
    def examples(self):
        return BATCH * (self.out / "steps").stat().st_size

    @torch.no_grad()
    def loss(self, rows):
        found = merge(self.out, self.out.with_name(f"{self.out.name}-merged"))
        model = transformers.AutoModelForCausalLM.from_pretrained(found.out)
        losses = [model(it, labels=it).loss.item() * len(it) for it in rows.split(256)]
        return len(found.merged), f"{self.examples:,}", f"{sum(losses) / len(rows):.4f}"


if __name__ == "__main__" and sys.argv[1] == "site":
    run_site(*sys.argv[2:])
elif __name__ == "__main__":
    folder, seconds = Path(sys.argv[1]).absolute(), 60 * float(*sys.argv[2:] or [60])
    os.environ |= {"EIGENGOSSIP_KEY": secrets.token_hex(32), "OMP_NUM_THREADS": "1"}
    rows = prepare(folder)
    with nat.sites(len(SITES)) as names:
        disturbed = Job(folder, "disturbed", names, round(seconds / STEP_SECONDS), STEP_SECONDS)
        held = disturbed.run(EVENTS, seconds)
        print(f"Examples: {disturbed.examples:,}", flush=True)
        jobs = [("Disturbed", *disturbed.loss(rows))]
        for n in 3, 4:
            calm = Job(folder, f"calm-{n}", names, round(disturbed.examples / (n * BATCH)), 0, n)
            calm.run()
            jobs.append(("Undisturbed", *calm.loss(rows)))
    print_table(["", "Sites merged", "Examples", "Held-out loss"], jobs)
    parts = enumerate(np.array_split(held, 6), 1)
    print_table(
        ["Sixth of the time", "Site 0's most MB", "Threads", "Descriptors"],
        ((k, *(f"{it:.0f}" for it in part.max(axis=0))) for k, part in parts),
    )
