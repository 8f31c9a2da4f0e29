"""A small Lightning job, in which the weights depend on every RNG stream, the data's order and the schedule."""

import os
import random
import signal
import time
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.connectors import signal_connector
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from ckptd_client import Loader
from ckptd_client.integrations.lightning import CkptdCallback
from support.jobs import PATIENCE, die, eventually
from support.states import frozen_copy, seed_all

BATCHES = 4
"""In an epoch, on each rank."""


class Net(pl.LightningModule):
    def __init__(self, width=16, activation=None, loader="ckptd", scores=(), nan_from=None, plateau=False, fold=None):
        super().__init__()
        self.save_hyperparameters("width", "activation", logger=False)
        middle = activation() if activation else nn.ReLU()
        self.layers = nn.Sequential(nn.Linear(8, width), middle, nn.Dropout(0.5), nn.Linear(width, 1))
        self.loader, self.scores, self.nan_from = loader, scores, nan_from
        self.plateau, self.fold, self.seen = plateau, fold, []

    def training_step(self, batch, index):
        self.seen.append(batch[0][:, 0].tolist())
        loss = self.layers(batch[0] * random.random() + np.random.standard_normal()).square().mean()
        self.log("loss", loss)
        return loss * float("nan") if self.nan_from is not None and self.global_step >= self.nan_from else loss

    def validation_step(self, batch, index):
        score = self.scores[self.current_epoch] if self.scores else self.layers(batch[0]).square().mean()
        if self.plateau:  # so that a validation that is skipped or repeated shows
            torch.rand(())
        self.log("score", score, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        if self.plateau:  # which lowers the rate after every epoch but the first
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)
            return [optimizer], [{"scheduler": scheduler, "monitor": "score"}]
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self):
        options = {"workers": {"num_workers": 1}, "seeded": {"generator": torch.Generator().manual_seed(1)}}
        kind = Loader if self.loader == "ckptd" else DataLoader
        return kind(
            self.data() if self.fold is None else Subset(self.data(), self.fold),
            batch_size=2,
            shuffle=True,
            **options.get(self.loader, {}),
        )

    def val_dataloader(self):
        return DataLoader(self.data(), batch_size=8)

    def data(self):
        samples = 2 * BATCHES * self.trainer.world_size
        return TensorDataset(torch.randn(samples, 8, generator=torch.Generator().manual_seed(0)))


class Manual(Net):
    """It accumulates three batches by itself, across epochs."""

    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        if (self.current_epoch * BATCHES + index) % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class Interrupt(pl.Callback):
    """When a batch is about to start, be killed, or stay until someone else does that."""

    def __init__(self, batch, how):
        self.batch, self.how = batch, how

    def on_train_batch_start(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx == self.batch:
            if self.how == "die":
                for save in list(trainer.strategy.checkpoint_io._checkpoints.opened.link.saves.pending.values()):
                    eventually(lambda save=save: save.staged or save.done())
                trainer.strategy.barrier()
                die()
            Path("waiting").touch()
            time.sleep(PATIENCE)


class Settle(pl.Callback):
    """Each save has committed or failed before the next batch, and nobody has been told."""

    def on_train_batch_start(self, trainer, *_):
        newest = trainer.strategy.checkpoint_io._checkpoints._newest
        eventually(lambda: not newest or newest.done())


class Thaw(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.layers[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.make_trainable(module.layers[0])


SCHEDULES = {"thaw": Thaw, "accumulation": lambda: pl.callbacks.GradientAccumulationScheduler({1: 2})}


class Slurm(SLURMEnvironment):
    """The ranks of the test's job, with Slurm's requeueing."""

    main_address, main_port = "127.0.0.1", 9

    def world_size(self):
        return dist.get_world_size() if dist.is_initialized() else 1

    def global_rank(self):
        return dist.get_rank() if dist.is_initialized() else 0

    local_rank = global_rank

    def node_rank(self):
        return 0

    def validate_settings(self, *_, **__):
        pass


class Warn(pl.Callback):
    """The last rank gets Slurm's signal at a hook's nth call. The call of scontrol only leaves a file."""

    def __init__(self, hook, call):
        self.calls = call
        setattr(self, hook, self.count)

    def setup(self, *_, **__):
        os.environ["SLURM_JOB_ID"] = "1"
        signal_connector.call = lambda *_, **__: Path("requeued").touch() or 0

    def count(self, trainer, *_):
        self.calls -= 1
        if self.calls == 0 and trainer.global_rank == trainer.world_size - 1:
            signal.raise_signal(signal.SIGUSR1)


def make_trainer(callbacks, **options):
    size = dist.get_world_size() if dist.is_initialized() else 1
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "limit_val_batches": 0}
    defaults = {"accelerator": "cpu", "devices": size, "strategy": "ddp" if size > 1 else "auto", "max_epochs": 3}
    return pl.Trainer(callbacks=callbacks, **quiet | defaults | options)


def fit(store, *, seed=0, run="run", resume=None, kill=None, hold=None, ema=False, net=(), saving=(), **options):
    """Without a `store`, it is plain Lightning."""
    seed_all(seed + (dist.get_rank() if dist.is_initialized() else 0))
    if announced := options.pop("seed_everything", None):
        pl.seed_everything(announced)
    model = (Manual if options.pop("manual", False) else Net)(**dict(net))
    callbacks = [ModelCheckpoint(**{"dirpath": "files", "save_last": True} | dict(saving))]
    callbacks += [CkptdCallback(run, store=store)] if store else []
    ema = ema and hasattr(pl.callbacks, "EMAWeightAveraging")  # since Lightning 2.6
    callbacks += [pl.callbacks.EMAWeightAveraging(decay=0.5)] if ema else []
    callbacks += [Interrupt(kill, "die")] if kill else [Interrupt(hold, "hold")] if hold else []
    callbacks += [SCHEDULES[options.pop("schedule")]()] if "schedule" in options else []
    callbacks += [ModelCheckpoint(**options.pop("also"))] if "also" in options else []
    callbacks += [Settle()] if options.pop("settle", False) else []
    if warn := options.pop("warn", None):
        callbacks, options["plugins"] = [*callbacks, Warn(*warn)], [Slurm()]
    if logger := options.pop("csv", None):
        options["logger"] = pl.loggers.CSVLogger(**logger)
    trainer = make_trainer(callbacks, **options)
    trainer.fit(model, ckpt_path=resume)
    if store and not trainer.is_global_zero:  # which hears of no removal, so its list could only grow
        assert not trainer.strategy.checkpoint_io._files
    state = {"model": model, "optimizer": trainer.optimizers[0], "scheduler": trainer.lr_scheduler_configs[0].scheduler}
    return frozen_copy(state) | {"step": trainer.global_step, "seen": model.seen}
