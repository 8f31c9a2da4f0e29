"""Having accelerate, and so the Trainer, run its own code for FSDP and DeepSpeed on CPUs with gloo."""

import os

from accelerate import DistributedType, PartialState
from torch.distributed.fsdp import FullStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP


def as_on_gpus():
    """accelerate offers the engines only to several accelerators. This is all that it takes to be offered them."""
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"


def deepspeed_config(engine):
    """For an engine such as "ZeRO-3". A layer's matrices are above the threshold, and the other parameters below."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo will do, and needs no compiler
    sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "stage3_param_persistence_threshold": 40}
    zero = {"stage": int(engine[5]), "stage3_gather_16bit_weights_on_model_save": True, **sizes}
    names = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    return {"zero_optimization": zero, **dict.fromkeys(names, "auto")}


def whole_weights(accelerator, model):
    """As accelerate gathers them: on rank 0, and perhaps on the others."""
    if isinstance(model, FSDP):  # accelerate's way offloads them, which crashes torch if they are on the CPU already
        with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, FullStateDictConfig()):
            weights = model.state_dict()
    else:
        weights = accelerator.get_state_dict(model)
    return {name: each.clone() for name, each in weights.items()} if accelerator.is_main_process else None
