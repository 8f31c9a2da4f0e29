"""An accelerate script as its own examples write one. With a `store`, it has one line more."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.utils import ProjectConfiguration
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ckptd_client.integrations.accelerate import use_ckptd
from support.accelerated import as_on_gpus, deepspeed_config, whole_weights
from support.jobs import die
from support.states import frozen_copy, seed_all


class Progress:
    """With a sum that differs between the ranks."""

    def __init__(self):
        self.batches, self.total = 0, 0.0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def make_accelerator(engine=None, *, automatic=True, limit=None, stateful=True, **options):
    if engine:
        as_on_gpus()
        if engine.startswith("ZeRO"):
            options["deepspeed_plugin"] = DeepSpeedPlugin(deepspeed_config(engine) | {"gradient_clipping": 0.0})
        else:
            first = {"use_orig_params": True, "sharding_strategy": "FULL_SHARD"}
            options["fsdp_plugin"] = FullyShardedDataParallelPlugin(
                **first if engine == "FSDP1" else {"fsdp_version": 2}
            )
    return Accelerator(
        **{"cpu": not engine} | options,
        gradient_accumulation_steps=2,
        step_scheduler_with_optimizer=False,
        project_config=ProjectConfiguration("project", automatic_checkpoint_naming=automatic, total_limit=limit),
        dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=stateful, use_seedable_sampler=stateful),
    )


def make_net(seed, dropout=0.1):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 13), nn.Dropout(dropout), nn.Tanh(), nn.Linear(13, 1))


def train(store, engine=None, *, seed=0, saves=(), holds=(), kill=None, end=18, dropout=0.1, fp16=False, **options):
    """It counts in micro-batches, of which an epoch has 6 and a step 2. A resumed job has another `seed`."""
    on_gpu = fp16 and torch.cuda.is_available()
    accelerator = make_accelerator(engine, **options, **{"cpu": False, "mixed_precision": "fp16"} if on_gpu else {})
    if fp16:  # accelerate makes one only for a GPU
        accelerator.scaler = type(accelerator.scaler or torch.amp.GradScaler("cpu"))(
            accelerator.device.type, init_scale=2.0, growth_interval=2
        )
    saving = use_ckptd(accelerator, "run", store=store) if store else None
    inputs = torch.randn(36, 5, generator=torch.Generator().manual_seed(0))
    nets = [make_net(seed + index, dropout) for index in range(1 if engine else 2)]
    optimizers = [torch.optim.AdamW(net.parameters(), lr=0.01) for net in nets]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]
    loader = DataLoader(TensorDataset(inputs), 6 // accelerator.num_processes, shuffle=True)
    loader, *prepared = accelerator.prepare(loader, *nets, *optimizers, *schedulers)
    models, optimizers, schedulers = (prepared[at : at + len(nets)] for at in range(0, len(prepared), len(nets)))
    accelerator.register_for_checkpointing(progress := Progress())
    seed_all(seed + accelerator.process_index)
    resumed = accelerator.load_state() if store or seed else None
    first = progress.batches
    while progress.batches < end:
        for (batch,) in loader:
            with accelerator.accumulate(*models):
                loss = sum((model(batch) - batch[:, :1].sin()).square().mean() for model in models)
                accelerator.backward(loss)
                for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                    optimizer.step()
                    optimizer.zero_grad()
                    if accelerator.sync_gradients:
                        scheduler.step()
            progress.batches, progress.total = progress.batches + 1, progress.total + loss.item()
            if progress.batches in saves and options.get("stateful", True):
                accelerator.save_state()
            if progress.batches in holds:
                saving.hold(step=progress.batches)
            if progress.batches == kill:
                saving.wait()
                accelerator.wait_for_everyone()
                die()
            if progress.batches == end:
                break
        if progress.batches in saves and not options.get("stateful", True):
            accelerator.save_state()
    found = {"weights": [whole_weights(accelerator, model) for model in models], "progress": progress.state_dict()}
    found |= {"lr": schedulers[-1].get_last_lr(), "scaler": accelerator.scaler and accelerator.scaler.state_dict()}
    accelerator.end_training()
    return found, (first, resumed and resumed.step)


def with_hooks(store):
    """As diffusers' scripts do: on rank 0, a hook saves one of the models itself, into a folder with other files."""
    accelerator = make_accelerator(automatic=False)

    def save_hook(models, weights, folder):
        if accelerator.is_main_process:
            torch.save(weights.pop(), Path(folder, "second.pt"))

    def load_hook(models, folder):
        models.pop().load_state_dict(torch.load(Path(folder, "second.pt")))

    nets = [make_net(0), make_net(1)]
    optimizer = torch.optim.AdamW([each for net in nets for each in net.parameters()])
    *models, optimizer = accelerator.prepare(*nets, optimizer)
    state = {"first": nets[0], "second": nets[1], "optimizer": optimizer}

    def step():
        accelerator.backward(sum(model(torch.ones(5)).sum() for model in models))
        optimizer.step()
        optimizer.zero_grad()
        return frozen_copy(state)

    with use_ckptd(accelerator, "run", store=store):
        accelerator.register_save_state_pre_hook(save_hook)
        accelerator.register_load_state_pre_hook(load_hook)
        for number in 1, 2:
            saved = step()
            assert accelerator.save_state("mine", step=number, metrics={"loss": 0.5}) == Path(os.path.abspath("mine"))
        step()
        assert accelerator.load_state("mine").step == 2
    assert "save_state" not in vars(accelerator)
    return frozen_copy(state), saved


def on_rank_0_alone(store):
    accelerator = make_accelerator(automatic=False)
    use_ckptd(accelerator, "run", store=store, solo=True, keep_last=1)
    accelerator.prepare(net := make_net(0))
    saved = frozen_copy({"net": net})
    for number in (10, 20) if accelerator.is_main_process else ():
        accelerator.save_state(f"checkpoint-{number}")
    nn.init.zeros_(net[0].weight)
    accelerator.load_state("checkpoint-20")
    dist.barrier()
    accelerator.end_training()
    return frozen_copy({"net": net}), saved
