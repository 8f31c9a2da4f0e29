"""A small job for Hugging Face's Trainer: a GPT-2 with dropout and tied weights, on generated tokens."""

import time
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from transformers import EarlyStoppingCallback, GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from ckptd_client.integrations.transformers import CkptdTrainer
from support.frameworks import steps
from support.jobs import die, eventually
from support.states import frozen_copy, seed_all


class Interrupt(TrainerCallback):
    """After a step, be killed once the save of `committed` is through, or stay until someone else does that."""

    def __init__(self, step, store, committed):
        self.step, self.store, self.committed = step, store, committed

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            if self.committed:
                eventually(lambda: [self.committed] == steps(self.store)[-1:])
                if args.save_total_limit and not args.load_best_model_at_end:  # or the kill leaves one too many
                    eventually(lambda: len(steps(self.store)) <= args.save_total_limit)
                die()
            Path("waiting").touch()
            time.sleep(100)


class Counter(TrainerCallback):
    taken = 0

    def on_step_end(self, *_, **__):
        self.taken += 1


def make_model(lora):
    torch.manual_seed(0)  # a pretrained base is the same in every process
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    if not lora:
        return model
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))


def train(store, *, seed=0, resume=None, kill=None, hold=None, lora=False, scores=None, **options):
    """Without a `store`, it is the plain Trainer. An epoch has 4 steps, and `kill` is a step and a saved step."""
    model, size = make_model(lora), dist.get_world_size() if dist.is_initialized() else 1
    tokens = torch.randint(32, (16 * size, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    defaults = {"output_dir": "out" if store else "plain", "max_steps": 10, "save_steps": 3, "learning_rate": 0.01}
    defaults |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1, "data_seed": 0}
    defaults |= {"use_cpu": True, "disable_tqdm": True, "report_to": [], "ddp_backend": "gloo" if size > 1 else None}
    counter = Counter()
    callbacks = [counter, Interrupt(kill[0], store, kill[1])] if kill else [counter]
    callbacks += [Interrupt(hold, store, None)] if hold else []
    given = {"train_dataset": data, "callbacks": callbacks}
    if scores:
        defaults |= {"eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": "score"}
        defaults |= {"load_best_model_at_end": True, "restore_callback_states_from_checkpoint": True}
        callbacks.append(EarlyStoppingCallback(2))
        given |= {"eval_dataset": data[:4], "compute_metrics": lambda _: {"score": scores[trainer.state.global_step]}}
    arguments = TrainingArguments(**defaults | options)
    trainer = (
        CkptdTrainer(model, arguments, run="run", store=store, **given) if store else Trainer(model, arguments, **given)
    )
    # Each rank has its own streams, and a resumed job starts from other ones and other weights.
    seed_all(seed + arguments.process_index)
    for parameter in model.parameters() if seed else ():
        parameter.data.add_(parameter.requires_grad)
    trainer.train(resume_from_checkpoint=resume)
    state = frozen_copy({"model": model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler})
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return state | {"losses": losses, "taken": counter.taken}
