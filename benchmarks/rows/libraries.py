"""Blocked time with other libraries' optimizers and loops, beside each one's own way to save GPT-2."""

import functools
import importlib.util
import os
import shutil
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from benchmarks import models
from benchmarks.measure import BLOCKED, FORWARD_AND_BACKWARD_SECONDS, Settings, record, settle, timed
from benchmarks.ours import RUN, Ckptd, stop_all
from benchmarks.processes import launch
from benchmarks.table import Table


class _Timer:
    """One system's saves, in a process of its own."""

    def __init__(self, settings: Settings, name: str) -> None:
        self.settings, self.name, self.is_ours = settings, name, name == Ckptd.name
        self.table, self.folder, self._saves = Table(""), settings.root / "files", 0

    @property
    def store(self) -> str:
        return Ckptd.daemon_in(self.settings.root).store

    def time(self, save: Callable[[], object], optimizers: Iterable[Optimizer], wait: Callable[[], object]) -> None:
        """`wait` is for ckptd's commit."""
        settle()
        blocked = timed(save)
        if self.is_ours:
            time.sleep(FORWARD_AND_BACKWARD_SECONDS)
            blocked += timed(lambda: [len(each.state) for each in optimizers])  # as the next step would
            wait()
        else:
            shutil.rmtree(self.folder)
        self._saves += 1
        if self._saves > 1:
            record(self.table, self.name, BLOCKED, blocked)


def muon(settings: Settings) -> Table:
    """blocked with torch's Muon, and AdamW for what is not a layer's matrix"""
    if not hasattr(torch.optim, "Muon"):
        return Table("GPT-2 with Muon: skipped, since this torch has none")
    return _compare("GPT-2 with Muon", settings, "torch", "torch.save", functools.partial(_loop, _muon))


def torchao(settings: Settings) -> Table:
    """the same with torchao's AdamW8bit; needs `torchao`"""
    return _compare("GPT-2 with AdamW8bit", settings, "torchao", "torch.save", functools.partial(_loop, _8_bits))


def cpu_adam(settings: Settings) -> Table:
    """the same with DeepSpeedCPUAdam; needs `deepspeed`, and a compiler"""
    os.environ["DS_ACCELERATOR"] = "cpu"
    run = functools.partial(_loop, _cpu_adam)
    return _compare("GPT-2 with DeepSpeedCPUAdam", settings, "deepspeed", "torch.save", run)


def lightning(settings: Settings) -> Table:
    """the same with AdamW under Lightning; needs `lightning`"""
    return _compare("GPT-2 under Lightning", settings, "lightning", "Lightning", _lightning)


def trainer(settings: Settings) -> Table:
    """the same under Hugging Face's Trainer; needs `transformers`"""
    return _compare("GPT-2 under the Trainer", settings, "transformers", "Trainer", _trainer)


def _compare(title: str, settings: Settings, package: str, peer: str, run: Callable[[_Timer], Table]) -> Table:
    if not importlib.util.find_spec(package):
        return Table(f"{title}: skipped, since {package} is not installed")
    table = Table(title)
    for name in Ckptd.name, peer:
        table.merge(launch(run, _Timer(settings, name)))
        stop_all(settings.root)
    table.beats(BLOCKED, [peer], 3)
    return table


def _muon(model: models.GPT2) -> list[Optimizer]:
    matrices = {each for each in model.blocks.parameters() if each.ndim == 2}
    optimizers = [
        torch.optim.Muon([each for each in model.parameters() if each in matrices], ns_steps=0),  # or a CPU is slow
        torch.optim.AdamW([each for each in model.parameters() if each not in matrices], fused=True),
    ]
    return _stepped(model, optimizers)


def _8_bits(model: nn.Module) -> list[Optimizer]:
    """Its step would first compile for minutes, so the state is made as that does, and filled at random."""
    from torchao.optim import AdamW8bit

    optimizer = AdamW8bit(model.parameters())
    for parameter in model.parameters():
        moments = {name: optimizer._new_buffer(parameter, name == "exp_avg") for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
        for moment in moments.values():
            getattr(moment, "codes", moment).random_(256)
    return [optimizer]


def _cpu_adam(model: nn.Module) -> list[Optimizer]:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return _stepped(model, [DeepSpeedCPUAdam(model.parameters())])


def _stepped(model: nn.Module, optimizers: list[Optimizer]) -> list[Optimizer]:
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()
    return optimizers


def _loop(make: Callable[[Any], list[Optimizer]], timer: _Timer) -> Table:
    optimizers = make(model := models.GPT2(timer.settings.quick))
    state = {"model": model} | {f"optimizer{number}": each for number, each in enumerate(optimizers)}

    def with_torch(step: int) -> None:
        timer.folder.mkdir()
        torch.save({name: each.state_dict() for name, each in state.items()}, timer.folder / str(step))

    if timer.is_ours:
        from ckptd_client import Client

        client = Client(RUN, store=timer.store, keep_last=2)
    else:
        torch.serialization.set_crc32_options(False)
    for step in timer.settings.steps:
        for tensor in (*model.parameters(), *(v for o in optimizers for s in o.state.values() for v in s.values())):
            if isinstance(tensor, torch.Tensor):
                getattr(tensor, "codes", tensor).detach().add_(1)  # so that no save can skip it
        del tensor
        if timer.is_ours:
            timer.time(functools.partial(client.save, state, step=step), optimizers, client.wait)
        else:
            timer.time(functools.partial(with_torch, step), optimizers, tuple)
    return timer.table


def _lightning(timer: _Timer) -> Table:
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = models.GPT2(timer.settings.quick)

        def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
            return self.model(tokens).logsumexp(-1).mean()

        def configure_optimizers(self) -> Optimizer:
            return torch.optim.AdamW(self.parameters(), fused=True)

        def on_train_batch_end(self, *_: object) -> None:
            save = functools.partial(fit.save_checkpoint, timer.folder / f"{self.global_step}.ckpt")
            timer.time(save, fit.optimizers, lambda: fit.strategy.checkpoint_io._checkpoints.wait())

    callbacks = []
    if timer.is_ours:
        from ckptd_client.integrations.lightning import CkptdCallback

        callbacks.append(CkptdCallback(RUN, store=timer.store))
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    fit = Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, default_root_dir=timer.folder, **quiet)
    fit.fit(Module(), torch.utils.data.DataLoader(torch.randint(100, (len(timer.settings.steps), 4))))
    return timer.table


def _trainer(timer: _Timer) -> Table:
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    base, options = Trainer, {}
    if timer.is_ours:
        from ckptd_client.integrations.transformers import CkptdTrainer

        base, options = CkptdTrainer, {"run": RUN, "store": timer.store}

    class Timed(base):
        def _save_checkpoint(self, *arguments: Any) -> None:
            save = functools.partial(super()._save_checkpoint, *arguments)
            timer.time(save, [self.optimizer], lambda: self._ckptd.checkpoints.wait())

    model = GPT2LMHeadModel(GPT2Config(n_embd=48, n_layer=2) if timer.settings.quick else GPT2Config())
    data = [{"input_ids": each, "labels": each} for each in torch.randint(100, (len(timer.settings.steps), 4))]
    arguments = TrainingArguments(
        str(timer.folder),
        num_train_epochs=1,
        per_device_train_batch_size=1,
        save_steps=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    Timed(model=model, args=arguments, train_dataset=data, **options).train()
    return timer.table
