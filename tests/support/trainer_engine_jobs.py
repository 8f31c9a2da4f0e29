"""The Trainer and TRL's under each engine. All take the same samples in a step, whatever the number of ranks."""

import peft
import torch
import torch.distributed as dist
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.tensor.debug import CommDebugMode
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from ckptd_client.integrations.transformers import CkptdTrainer
from support.accelerated import as_on_gpus, deepspeed_config, whole_weights
from support.frameworks import command
from support.states import seed_all
from support.trainer_jobs import Counter, Interrupt, Stop

ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"),
    "lora+": lambda: peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, modules_to_save=["ln_f"]),
    "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
}


def make_model(dropout=0.1):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 1}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **dropouts))


def make_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(32)}, unk_token="w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w0", pad_token="w0")


def engine_arguments(engine):
    size = dist.get_world_size() if dist.is_initialized() else 1
    if engine in ("plain", "DDP"):
        return {"use_cpu": True, "ddp_backend": "gloo" if size > 1 else None}
    as_on_gpus()
    if engine.startswith("ZeRO"):
        config, bf16 = deepspeed_config(engine), "bf16" in engine
        transformers.training_args.is_torch_bf16_gpu_available = lambda: True
        if "own" in engine:
            config["optimizer"] = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
            config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": 8}}
        return {"deepspeed": config | {"bf16": {"enabled": bf16}}, "bf16": bf16, "warmup_steps": 8 * ("own" in engine)}
    config = {"version": int(engine[4]), "sync_module_states": False, "use_orig_params": "flat" not in engine}
    if int(transformers.__version__.partition(".")[0]) < 5:
        config["fsdp_version"] = config["version"]
    return {"fsdp": "full_shard auto_wrap", "fsdp_config": config}


class End(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


class NoCollectives:
    def _save_checkpoint(self, *args):
        with CommDebugMode() as collectives:
            super()._save_checkpoint(*args)
        assert collectives.get_total_counts() == 0

    def store_flos(self):
        """The Trainer's own gathering of a number."""


def train(
    store,
    engine,
    *,
    seed=0,
    resume=None,
    kill=None,
    stop=None,
    adapter=None,
    dropout=0.1,
    scores=None,
    sft=False,
    **more,
):
    """Without a `store`, it is the stock trainer. An epoch has 3 steps."""
    size = dist.get_world_size() if dist.is_initialized() else 1
    options = {"output_dir": "out" if store else "plain", "max_steps": 8, "save_steps": 2, "learning_rate": 0.01}
    options |= {"per_device_train_batch_size": 6 // size, "gradient_accumulation_steps": 2, "logging_steps": 1}
    options |= {"data_seed": 0, "disable_tqdm": True, "report_to": [], "dataloader_pin_memory": False, "bf16": False}
    options |= {"optim": "adamw_torch"} | engine_arguments(engine) | ({} if store else {"save_strategy": "no"})
    tokens = torch.randint(2, 32, (36, 8), generator=torch.Generator().manual_seed(0))
    data, model = [{"input_ids": row, "labels": row} for row in tokens], make_model(dropout)
    callbacks = [counter := Counter(), *([Interrupt(kill[0], store, kill[1])] if kill else [])]
    callbacks += [End(more.pop("end"))] if "end" in more else []
    callbacks += [stop := Stop(*stop)] if stop else []
    given, kind, arguments = {"train_dataset": data, "callbacks": callbacks}, Trainer, TrainingArguments
    ours = {"run": "run", "store": store} if store else {}
    if scores:
        options |= {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "score"}
        given |= {"eval_dataset": data[:6], "compute_metrics": lambda _: {"score": scores[trainer.state.global_step]}}
    if sft:
        import datasets
        from trl import SFTConfig, SFTTrainer

        texts = [" ".join(f"w{each}" for each in row.tolist()) for row in tokens]
        given |= {"train_dataset": datasets.Dataset.from_dict({"text": texts}), "processing_class": make_tokenizer()}
        given |= {"peft_config": ADAPTERS[adapter]()} if adapter else {}
        kind, arguments = SFTTrainer, SFTConfig
    elif adapter:
        model = peft.get_peft_model(model, ADAPTERS[adapter]())
    kind = type("Ours", (NoCollectives, CkptdTrainer, kind), {}) if store else kind
    trainer = kind(model, arguments(**options | more), **given, **ours)
    if stop:
        stop.trainer = trainer
    # A resumed job starts from other streams and other weights.
    seed_all(seed + trainer.args.process_index)
    for parameter in trainer.model.parameters() if seed else ():
        parameter.data.add_(parameter.requires_grad)
    trainer.train(resume_from_checkpoint=resume)
    logged = trainer.state.log_history
    found = {"losses": [entry["loss"] for entry in logged if "loss" in entry], "taken": counter.taken}
    if scores:
        found["scored"] = {entry["step"]: entry["eval_loss"] for entry in logged if "eval_loss" in entry}
        found["final"] = trainer.evaluate()["eval_loss"]
    return found | {"weights": whole_weights(trainer.accelerator, trainer.model_wrapped)}


def exported(store, adapter):
    """By the names that the model in training had."""
    command("export", "run", "exported", "--format", "hf", "--store", store)
    if adapter:
        return dict(peft.PeftModel.from_pretrained(make_model(), "exported").state_dict())
    return dict(GPT2LMHeadModel.from_pretrained("exported").state_dict())


def grpo(store, steps):
    """Returns the coefficient that it began with, and the one that it ended with."""
    import datasets
    from trl import GRPOConfig, GRPOTrainer

    class Ours(CkptdTrainer, GRPOTrainer):
        def training_step(self, *args):
            seen.append(self.entropy_coef)
            return super().training_step(*args)

    def reward(completions, **_):
        return [float(len(each)) for each in completions]

    options = {"use_adaptive_entropy": True, "entropy_target": 100.0, "num_generations": 2, "max_completion_length": 2}
    options |= {"per_device_train_batch_size": 2, "use_cpu": True, "bf16": False, "report_to": [], "max_steps": steps}
    given = {
        "train_dataset": datasets.Dataset.from_dict({"prompt": ["w2 w3"] * 4}),
        "processing_class": make_tokenizer(),
    }
    trainer, seen = Ours(make_model(), reward, GRPOConfig("out", **options), **given, run="run", store=store), []
    trainer.train(resume_from_checkpoint=True)
    return seen[0], trainer.entropy_coef
