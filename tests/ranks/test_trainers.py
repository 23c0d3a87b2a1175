"""``GossipTrainer`` and ``GossipCallback``: one line each, through restarts and SIGTERM."""

import math
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from jobs import FSDP, on_sites, outcomes
from site_jobs import egt, nn, torch
from sweeps import wait_until

transformers = pytest.importorskip("transformers")
lightning = pytest.importorskip("lightning")


def launched(rank, ranks):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if ranks > 1:
        given = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ |= {key: str(it) for key, it in given.items()} | {"TORCHELASTIC_RUN_ID": "test"}


def arguments(folder, **more):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    return transformers.TrainingArguments(str(folder), **quiet | more)


class Walk(nn.Module):
    """It notes the examples that it sees. Its loss is 1, and its gradient -1."""

    def __init__(self):
        super().__init__()
        self.w, self.seen = nn.Parameter(torch.zeros(1)), []

    def forward(self, x):
        self.seen += x.tolist() * self.training
        return {"loss": 1 + (self.w.detach() - self.w).sum()}


class Noting(transformers.TrainerCallback):
    def __init__(self, after_step):
        self.steps, self.saves, self.epochs, self._after_step = [], [], [], after_step

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        self.steps.append((state.global_step, optimizer.param_groups[0]["lr"]))

    def on_step_end(self, args, state, control, **_):
        self._after_step(state.global_step)

    def on_save(self, args, state, control, **_):
        self.saves.append(state.global_step)

    def on_epoch_end(self, args, state, control, **_):
        self.epochs.append(state.global_step)


def under_trainer(folder, after_step, **options):
    model, noting = Walk(), Noting(after_step)
    more = {"lr_scheduler_type": "cosine", "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    more |= {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "logging_steps": 10,
    }
    trainer = egt.GossipTrainer(
        *(model, arguments(folder, num_train_epochs=2, save_steps=40, **more)),
        train_dataset=[{"x": k} for k in range(800)],
        callbacks=[noting],
        **options,
    )
    trainer.train()
    logs = [it for it in trainer.state.log_history if "loss" in it]
    assert [it["loss"] for it in logs] == pytest.approx([1] * len(logs))
    assert logs[-1]["gossip/rounds"] == trainer.state.global_step == noting.saves[-1] == 200
    assert noting.epochs[-1] == 200 and trainer.state.epoch == 2  # noqa: PT018
    return noting.steps, model.seen, model.w.item()


class Lit(lightning.LightningModule):
    def __init__(self, after_step):
        super().__init__()
        self.net, self.steps, self._after_step = Walk(), [], after_step

    def training_step(self, x):
        return self.net(x)["loss"]

    def on_before_optimizer_step(self, optimizer):
        self.steps.append((self.global_step, optimizer.param_groups[0]["lr"]))

    def on_train_batch_end(self, outputs, batch, index):
        if index % 2:
            self._after_step(self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1.0)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def under_lightning(folder, after_step, **options):
    site = egt.GossipCallback(**options, folder=folder, save_steps=40)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, accumulate_grad_batches=2, callbacks=[site], **quiet
    )
    model = Lit(after_step)
    trainer.fit(model, torch.utils.data.DataLoader(range(800), 2, shuffle=True))
    assert (trainer.global_step, trainer.current_epoch) == (200, 2)
    return model.steps, model.net.seen, model.net.w.item()


def cosine(step):
    return (1 + math.cos(math.pi * step / 200)) / 2


@pytest.mark.parametrize("train", [under_trainer, under_lightning])
def test_a_site_that_returns_and_one_that_joins_go_by_the_jobs_step(train, tmp_path):
    def work(site, rank, sites):
        def may_step():
            """Sites join at exchanges, so the job goes on only as far as a late one needs it to."""
            with networks[-1].using() as protocol:
                links = protocol.state.neighbours.values()
                needed = any(it.requested or it.pairing.offers for it in links)
            return needed or len(list(tmp_path.glob("back-*"))) == 3

        def after_step(step):
            (tmp_path / f"at-{step}").touch()
            (tmp_path / f"back-{site}").touch() if step > 90 else None
            if step >= 100:
                wait_until(may_step)
            if site == 1 and step == 50:
                os.kill(os.getpid(), signal.SIGTERM)

        from eigengossip.runtime.network.thread import NetworkThread

        networks, start = [], NetworkThread.__init__
        NetworkThread.__init__ = lambda it, *a, **k: networks.append(it) or start(it, *a, **k)
        launched(rank, 1)
        n = max(2, site + 1)
        options = {"gossip": f"ring:{n}", "site": site, "sites": sites[:n], "survive": True}
        options |= {"algorithm": "dsgd,every=5", "same_batches": True}
        if site == 1:
            with pytest.raises(SystemExit, match="143"):
                train(tmp_path / "out", after_step, **options)
            assert list(tmp_path.glob("out/site-1/rank-0/round-5[01].pt"))
        if site:
            wait_until((tmp_path / "at-90").exists)
        return train(tmp_path / "out", after_step, **options)

    found = on_sites(work, [1, 1, 1])
    for steps, _, w in found:
        assert [rate for _, rate in steps] == pytest.approx([cosine(t) for t, _ in steps], abs=1e-6)
        assert w == found[0][2] == pytest.approx(sum(map(cosine, range(200))), rel=0.05)
    assert len(found[0][0]) == 200
    assert all(90 <= steps[0][0] < 199 == steps[-1][0] for steps, *_ in found[1:])
    first = found[0][1][: 4 * 90]
    assert len(set(first)) == len(first)
    assert len(set(first) & {k for _, seen, _ in found[1:] for k in seen[:8]}) <= 1


@pytest.mark.parametrize("train", [under_trainer, under_lightning])
def test_sites_that_need_each_other_stop_together_and_end_as_an_unbroken_job(train, tmp_path):
    def work(site, rank, sites):
        def after_step(step):
            if site == 1 and step == 3:
                os.kill(os.getpid(), signal.SIGTERM)

        launched(rank, 1)
        options = {"gossip": "ring:2", "site": site, "sites": sites, "same_batches": True}
        options |= {"algorithm": "diloco,every=7,delay=2"}
        with pytest.raises(SystemExit, match="143"):
            train(tmp_path / "broken", after_step, **options)
        resumed, whole = (train(tmp_path / it, id, **options) for it in ("broken", "whole"))
        if train is under_lightning:  # Once more, after its end
            assert train(tmp_path / "whole", id, **options) == ([], [], whole[2])
        return resumed, whole

    found = on_sites(work, [1, 1])
    for (steps, seen, w), (_, all_seen, due) in found:
        assert 100 < len(steps) < 200
        assert seen == all_seen[-len(seen) :]
        assert w == pytest.approx(due, rel=1e-6)
    assert sorted(k for _, (_, seen, _) in found for k in seen[:400]) == list(range(800))


@pytest.mark.parametrize("kind", ["ddp", "peft", "fsdp"])
def test_the_merged_checkpoints_load_as_the_model_that_training_left(kind, tmp_path):
    if kind == "fsdp" != FSDP:
        pytest.skip("This PyTorch cannot shard on a CPU.")
    config = transformers.LlamaConfig(
        **{"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(base := tmp_path / "base")
    tokens = torch.randint(64, (64, 8)).tolist()

    def work(site, rank, sites):
        launched(rank, 2 - site)
        found = []
        for steps in 4, 8, 8:  # It stops, goes on, and is started again after its end.
            more = {"max_steps": steps, "per_device_train_batch_size": 2, "learning_rate": 0.01}
            given, sharding = arguments(tmp_path / str(site), save_only_model=True, **more), {}
            if kind == "fsdp" and site == 0:
                sharding = {"distributed_config": transformers.DistributedConfig(fsdp_size=2)}
            model = transformers.AutoModelForCausalLM.from_pretrained(base, **sharding)
            if kind == "peft":
                import peft

                torch.manual_seed(site)
                lora = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"])
                model = peft.get_peft_model(model, lora)
            trainer = egt.GossipTrainer(
                *(model, given),
                train_dataset=[{"input_ids": it, "labels": it, "unused": "text"} for it in tokens],
                **{"gossip": "ring:2", "algorithm": "diloco,every=3", "survive": True},
                **{"site": site, "sites": sites},
            )
            trainer.train()
            with torch.no_grad():
                logits = model.eval()(torch.tensor(tokens[:2])).logits
            found.append((trainer.gossip_optimizer.stats.bytes_sent, logits.numpy()))
        return found

    found = on_sites(work, [2, 1], outcomes)
    for ends in found:
        assert not isinstance(ends, BaseException), ends
        np.testing.assert_allclose(ends[1][1], found[0][2][1], atol=1e-6)
        assert ends[1][0] == ends[2][0]
    merged = egt.merge([tmp_path / "0", tmp_path / "1"], tmp_path / "merged")
    assert merged.rounds == {0: 8, 1: 8}
    if kind == "peft":
        import peft

        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        model = peft.PeftModel.from_pretrained(model, merged.out)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(merged.out)
    logits = model(torch.tensor(tokens[:2])).logits.detach().numpy()
    np.testing.assert_allclose(logits, found[0][1][1], atol=1e-5)
    assert np.abs(logits - found[0][0][1]).max() > 1e-3


def test_a_plain_trainers_checkpoints_merge_and_resume(tmp_path):
    def work(site, rank, sites):
        launched(rank, 1)
        options = {"site": site, "sites": sites, "same_batches": True, "algorithm": "dsgd,every=9"}
        data, folder = [{"x": k} for k in range(64)], tmp_path / str(site)
        local = torch.optim.SGD((model := Walk()).parameters(), 1 + site)
        optimizer = egt.GossipOptimizer(model, local, "ring:2", **options)
        given = arguments(folder, max_steps=4, lr_scheduler_type="constant", max_grad_norm=0)
        transformers.Trainer(model, given, train_dataset=data, optimizers=(optimizer, None)).train()
        optimizer.close(average=True)
        if site == 0:
            egt.merge([tmp_path / "0", tmp_path / "1"], tmp_path / "from states")
            egt.merge([tmp_path / "0", tmp_path / "1"], tmp_path / "own.safetensors")
        given.max_steps, local = 6, torch.optim.SGD((model := Walk()).parameters(), 1 + site)
        options |= {"train_dataset": data, "optimizers": (local, None)}
        egt.GossipTrainer(model, given, gossip="ring:2", **options).train()
        return model.w.item(), len(model.seen)

    from safetensors.torch import load_file

    assert on_sites(work, [1, 1]) == [(9, 16)] * 2
    for site in "01":
        shutil.copytree(
            tmp_path / site / "checkpoint-6", tmp_path / "copies" / site / "checkpoint-6"
        )
    assert egt.merge(tmp_path / "copies", tmp_path / "from weights").merged == (0, 1)
    with pytest.raises(ValueError, match="has weights alone"):
        egt.merge([tmp_path / "1", tmp_path / "0" / "checkpoint-6"], tmp_path / "mixed")
    paths = "from states/model.safetensors", "own.safetensors", "from weights/model.safetensors"
    assert [load_file(tmp_path / it)["w"].item() for it in paths] == [6, 6, 9]


def test_checkpoints_that_it_cannot_go_on_from_are_not_overwritten(tmp_path):
    def work(site, rank, sites):
        launched(rank, 1)
        data, given = [{"x": k} for k in range(64)], arguments(tmp_path, max_steps=4, save_steps=2)
        transformers.Trainer(Walk(), given, train_dataset=data).train()
        trainer = egt.GossipTrainer(Walk(), given, train_dataset=data, gossip="isolated:1")
        for resumed in None, True, str(tmp_path / "checkpoint-4"), tmp_path / "checkpoint-2":
            with pytest.raises(ValueError, match="load that by from_pretrained"):
                trainer.train(resumed)

    on_sites(work, [1])


def test_data_with_a_length_and_no_index_need_max_steps(tmp_path):
    def work(site, rank, sites):
        launched(rank, 1)
        options = {"train_dataset": {0: {"x": 0}}.values(), "gossip": "isolated:1"}
        trainer = egt.GossipTrainer(Walk(), arguments(tmp_path), site=site, sites=sites, **options)
        with pytest.raises(ValueError, match="give the job's max_steps"):
            trainer.train()

    on_sites(work, [1])


def test_sites_with_data_of_their_own_read_all_of_it_in_each_epoch(tmp_path):
    def work(site, rank, sites):
        launched(rank, 1)
        options = {"site": site, "sites": sites, "survive": True, "same_batches": True}
        callback = egt.GossipCallback("ring:2", folder=tmp_path, split=False, **options)
        trainer = lightning.Trainer(
            max_steps=12, limit_train_batches=5, callbacks=[callback], barebones=True
        )
        trainer.fit(model := Lit(id), torch.utils.data.DataLoader(range(8 + 8 * site), 2))
        return trainer.current_epoch, model.net.seen

    assert on_sites(work, [1, 1]) == [
        (3, [*range(8)] * 3),
        (3, [*range(16), *range(8)]),  # Its third epoch of five steps is cut short.
    ]


def test_sigterm_to_the_loaders_workers_too_still_saves(tmp_path):
    def work(site, rank, sites):
        def after_step(step):
            if step == 3:
                outsider = [sys.executable, "-c", f"import os; os.killpg({os.getpgid(0)}, 15)"]
                subprocess.run(outsider, start_new_session=True, check=True)

        launched(rank, 1), os.setpgid(0, 0)
        given = arguments(tmp_path, max_steps=999, gradient_accumulation_steps=4)
        given.dataloader_num_workers, given.dataloader_multiprocessing_context = 1, "fork"
        options = {"train_dataset": [{"x": 0}] * 9, "site": site, "sites": sites}
        trainer = egt.GossipTrainer(
            Walk(), given, callbacks=[Noting(after_step)], gossip="isolated:1", **options
        )
        with pytest.raises(SystemExit, match="143"):
            trainer.train()

    on_sites(work, [1])
    assert list(tmp_path.glob("checkpoint-*/model.safetensors"))
