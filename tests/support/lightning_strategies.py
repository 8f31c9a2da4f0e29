"""The engines' model as a LightningModule, under each of Lightning's strategies.

Lightning starts FSDP and DeepSpeed only on a GPU. `strategy` changes no more than makes their real code run on a CPU.
"""

import contextlib
import os

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from ckptd_client import Loader
from ckptd_client.integrations.lightning import CkptdCallback
from support.engines import Block, Net, groups
from support.layouts import whole
from support.lightning_jobs import Interrupt, make_trainer


class Model(pl.LightningModule):
    """All ranks have the same batches, so the world size does not matter unless the loss is `noisy`."""

    def __init__(self, width=7, noisy=False):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net, self.losses, self.note, self.configured = Net(width), [], None, False

    def configure_model(self):
        if self.configured or not (mesh := self.device_mesh):
            return
        self.configured = True
        if mesh["tensor_parallel"].size() > 1:
            plan = {"blocks.*.up": ColwiseParallel(output_layouts=Replicate())}
            parallelize_module(self.net, mesh["tensor_parallel"], plan)
        else:
            for each in [*self.net.blocks, self.net]:
                fully_shard(each, mesh=mesh["data_parallel"])

    def training_step(self, batch, index):
        loss = self.net(batch) * (1 + torch.rand(()).item() * self.hparams.noisy)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, index):
        self.log("score", self.net(batch).item())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(groups(self.trainer.model), lr=0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}]

    def train_dataloader(self):
        tokens = torch.randint(11, (16, 5), generator=torch.Generator().manual_seed(0))
        return Loader(tokens, batch_size=4, shuffle=True, rank=0, world_size=1)

    def val_dataloader(self):
        return torch.utils.data.DataLoader([torch.arange(5).view(1, 5)], batch_size=None)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = self.global_rank, {k: tuple(v.shape) for k, v in checkpoint["state_dict"].items()}

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]

    def on_train_end(self):
        """By the engine's own gathering."""
        model, gathered = self.trainer.model, contextlib.nullcontext()
        if isinstance(model, FullyShardedDataParallel):
            gathered = FullyShardedDataParallel.summon_full_params(model)
        elif isinstance(self.trainer.strategy, DeepSpeedStrategy):
            from deepspeed import zero

            gathered = zero.GatheredParameters(list(self.parameters()))
        with gathered:
            named = model.named_parameters() if isinstance(model, FullyShardedDataParallel) else self.named_parameters()
            self.weights = {name: whole(each).cpu().clone() for name, each in named}


def strategy(name, gpu=False, **options):
    size = dist.get_world_size() if dist.is_initialized() else 1
    if name in ("FSDP2", "tensor parallel"):
        return ModelParallelStrategy(*((size, 1) if name == "FSDP2" else (1, size)), **options)
    if name.startswith("FSDP"):
        options = {"auto_wrap_policy": {Block}, "use_orig_params": name == "FSDP"} | options
        return FSDPStrategy(**options) if gpu else _FSDPOnCpu(**options)
    if name.startswith("ZeRO"):
        os.environ.setdefault("DS_ACCELERATOR", "cuda" if gpu else "cpu")
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo will do, and needs no compiler
        sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        made = (DeepSpeedStrategy if gpu else _DeepSpeedOnCpu)(stage=int(name[-1]), **sizes, **options)
        made.config["zero_optimization"]["stage3_param_persistence_threshold"] = 80
        return made
    return {"one device": "auto", "DDP": "ddp_find_unused_parameters_true"}[name]


class _FSDPOnCpu(FSDPStrategy):
    """The Trainer refuses a CPU only for the class itself. FSDP gets the device's index, which a CPU lacks."""

    def _setup_model(self, model):
        real = FullyShardedDataParallel.__init__
        FullyShardedDataParallel.__init__ = lambda *args, **kwargs: real(*args, **kwargs | {"device_id": "cpu"})
        try:
            return super()._setup_model(model)
        finally:
            FullyShardedDataParallel.__init__ = real


class _DeepSpeedOnCpu(DeepSpeedStrategy):
    """Its own `setup_environment` only adds a check for CUDA, and it wants devices with an index."""

    def setup_environment(self):
        self.parallel_devices = [torch.device("cpu", index) for index in range(self.num_processes)]
        DDPStrategy.setup_environment(self)


def trainer_for(name, store, run="run", *, saving=(), kill=None, gpu=False, how=(), ckptd=(), more=(), **options):
    """Without a `store`, it is plain Lightning, and saves only if there is `saving`."""
    callbacks = [CkptdCallback(run, store=store, **dict(ckptd))] if store else []
    if store or saving:
        callbacks += [ModelCheckpoint(**{"dirpath": run, "every_n_train_steps": 3, "save_last": "link"} | dict(saving))]
    callbacks += [*more, Interrupt(kill, "die")] if kill else more
    defaults = {"enable_checkpointing": bool(store or saving), "max_epochs": 2, "num_sanity_val_steps": 0}
    defaults |= {"accelerator": "cuda"} if gpu else {}
    return make_trainer(callbacks, strategy=strategy(name, gpu, **dict(how)), **defaults | options)


def fit(name, store, run="run", *, seed=0, resume=None, model=None, noisy=False, **options):
    trainer = trainer_for(name, store, run, **options)
    torch.manual_seed(seed)
    model = model() if model else Model(noisy=noisy)
    torch.manual_seed(seed + trainer.global_rank * (name != "tensor parallel"))
    trainer.fit(model, ckpt_path=resume)
    return model
