"""One model and its AdamW under every engine. Each engine's own gathering calls say what it holds."""

import os
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, StateDictType, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

from ckptd_client.save.capture import Capture
from ckptd_client.save.gate import Gate
from support.layouts import mesh, whole
from support.states import assert_same

MOMENTS = ("exp_avg", "exp_avg_sq")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(width, 13), nn.Linear(13, width), nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(x + self.down(self.up(x).tanh()))


class Net(nn.Module):
    """It has a tie, a frozen block, a buffer and a single number, and no size divides by the ranks."""

    def __init__(self, width=7):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, width), nn.Linear(width, 11, bias=False)
        self.blocks = nn.Sequential(Block(width), Block(width).requires_grad_(False), Block(width))
        self.head.weight, self.gain = self.embed.weight, nn.Parameter(torch.ones(1))
        self.register_buffer("shift", torch.randn(width))

    def forward(self, tokens):
        return (self.head(self.blocks(self.embed(tokens).add_(self.shift))) * self.gain).float().square().mean()


def groups(model):
    """FSDP1's flat parameters can be in only one group, so both have the same settings."""
    named = list(model.named_parameters())
    found = [[each for name, each in named if name.endswith("bias") == bias] for bias in (False, True)]
    return [{"params": each} for each in found if each]


class Plain:
    def __init__(self, seed, make=torch.optim.AdamW, net=None, **options):
        torch.manual_seed(seed)
        self.net = net or Net()
        self.model = self.wrap(self.net, **options)
        self.optimizer = make(groups(self.model), lr=0.01 * (seed + 1))
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def wrap(self, net, dtype=torch.float32):
        return net.to(dtype)

    def train(self, steps):
        """Returns the losses. All ranks have the same batches, so the world size does not matter."""
        batches = (torch.randint(11, (4, 5), generator=torch.Generator().manual_seed(each)) for each in steps)
        return [self.step(batch.to(self.net.shift.device)).item() for batch in batches]

    def step(self, batch):
        (loss := self.model(batch)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def contents(self):
        """The weights that are trained, the moments and the counts, by name and at full size."""
        found = {"lr": self.optimizer.param_groups[0]["lr"], "shift": self.net.shift.float()}
        for name, parameter in self.net.named_parameters():
            found[name] = whole(parameter)
            found |= {f"{name}/{key}": whole(each) for key, each in self.optimizer.state.get(parameter, {}).items()}
        return found


class Ddp(Plain):
    def wrap(self, net):
        return DistributedDataParallel(net, find_unused_parameters=True)


class Fsdp2(Plain):
    def wrap(self, net):
        for block in net.blocks:
            fully_shard(block, mesh=mesh())
        return fully_shard(net, mesh=mesh())


class Fsdp1(Plain):
    def wrap(self, net, strategy="FULL_SHARD", **options):
        options |= {"device_mesh": mesh(2, 2)} if strategy == "HYBRID_SHARD" else {}
        options = {"auto_wrap_policy": ModuleWrapPolicy([Block]), "device_id": torch.device("cpu")} | options
        return FullyShardedDataParallel(net, sharding_strategy=ShardingStrategy[strategy], **options)

    def contents(self):
        found = {"lr": self.optimizer.param_groups[0]["lr"]}
        with FullyShardedDataParallel.state_dict_type(self.model, StateDictType.FULL_STATE_DICT):
            found |= {name: each.clone() for name, each in self.model.state_dict().items() if name != "head.weight"}
            moments = FullyShardedDataParallel.optim_state_dict(self.model, self.optimizer)["state"]
        if self.model._use_orig_params and self.model.sharding_strategy != ShardingStrategy.NO_SHARD:
            # On a CPU, torch gives each moment the memory of the last that it gathered.
            for name, parameter in self.net.named_parameters():
                name, pieces = name.replace("._fsdp_wrapped_module", ""), [None] * self.model.world_size
                dist.all_gather_object(pieces, self.optimizer.state.get(parameter), self.model.process_group)
                for key in MOMENTS if name in moments else ():
                    moments[name][key] = torch.cat([each[key] for each in pieces if each]).view_as(found[name])
        return found | {f"{name}/{key}": each.clone() for name in moments for key, each in moments[name].items()}


def import_deepspeed(accelerator="cpu"):
    """The first call in a process chooses the accelerator."""
    if "deepspeed" not in sys.modules or "LOCAL_RANK" not in os.environ:  # transformers imports it too
        os.environ.update(DS_ACCELERATOR=accelerator, RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
        os.environ.update(LOCAL_RANK=str(torch.cuda.current_device() if accelerator == "cuda" else 0))
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo will do, and needs no compiler
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for a CPU that is fast at it
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return deepspeed


class Zero(Plain):
    def __init__(self, seed, stage, make=torch.optim.AdamW, config=None, net=None, **zero):
        deepspeed = import_deepspeed()
        torch.manual_seed(seed)
        self.net = net or Net()
        # The blocks' matrices are above the threshold, and the other parameters below.
        sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "stage3_param_persistence_threshold": 80}
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_clipping": 0,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": {"stage": stage, **sizes, **zero},
        } | (config or {})
        given = make and make(groups(self.net), lr=0.01 * (seed + 1))
        self.model = deepspeed.initialize(model=self.net, optimizer=given, config=config)[0]
        self.optimizer, self.given = self.model.optimizer, self.model.basic_optimizer
        self.state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.model.lr_scheduler}
        if not self.model.lr_scheduler:
            del self.state["scheduler"]

    def step(self, batch):
        self.model.backward(loss := self.model(batch))
        self.model.step()
        return loss

    def contents(self):
        from deepspeed import utils, zero

        found = {"lr": self.given.param_groups[0]["lr"], "shift": self.net.shift.float()}
        (count,) = {float(each["step"]) for each in self.given.state.values()}
        if hasattr(
            self.optimizer, "_lazy_init_hp_params_optimizer_state"
        ):  # which a step calls too early for two groups
            self.optimizer._hp_optimizer_states_linked = False
            self.optimizer._lazy_init_hp_params_optimizer_state()
        for name, parameter in self.net.named_parameters():
            with zero.GatheredParameters([parameter]):
                found[name] = parameter.detach().clone()
            if parameter.requires_grad:
                master = utils.safe_get_full_fp32_param(parameter)
                assert torch.equal(master.to(parameter.dtype), found[name]), name
                found |= {f"{name}/{key}": utils.safe_get_full_optimizer_state(parameter, key) for key in MOMENTS}
                found |= {name: master, f"{name}/step": torch.tensor(count)}
            else:
                found[name] = found[name].float()
        return found


ENGINES = {
    "plain": (Plain, {}),
    "DDP": (Ddp, {}),
    "FSDP2": (Fsdp2, {}),
    "FSDP1": (Fsdp1, {}),
    "FSDP1, original parameters": (Fsdp1, {"use_orig_params": True}),
    **{f"ZeRO-{stage}": (Zero, {"stage": stage}) for stage in (1, 2, 3)},
}


def start(engine, seed, **options):
    kind, defaults = ENGINES[engine]
    return kind(seed, **defaults | options)


def check_overlap(runs, make, run):
    """A step right after a save, of buffers that are large enough to be copied after the call."""
    job, live = (make(seed, net=Net(5000)) for seed in (0, 1))
    job.train(range(2))
    for overlap in ("optimizer", "all"):
        with runs.client(f"{run}-{overlap}", overlap=overlap) as client:
            client.save(job.state, step=1).wait()  # the next keeps its leaves
            job.train([1])
            expected = job.contents()
            # With no thread to copy, whatever is deferred waits for the step.
            with mock.patch.object(Capture, "start", no_copier):
                client.save(job.state, step=2)
            stepping = getattr(job, "given", job.optimizer)
            assert (type(vars(stepping)["state"]) is Gate) == hasattr(torch._C, "_storage_Use_Count")
            job.train([2])
        runs.restore(live.state, client.run)
        assert_same(live.contents(), expected)


def no_copier(capture):
    capture._link.courier.submit(capture._hand_over)
    capture._save.captured = True
