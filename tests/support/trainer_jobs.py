"""A small job for Hugging Face's Trainer: a GPT-2 with dropout and tied weights, on generated tokens."""

import time
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    ResNetConfig,
    ResNetForImageClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from ckptd_client.integrations.transformers import CkptdTrainer
from support.frameworks import steps
from support.jobs import PATIENCE, die, eventually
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
            time.sleep(PATIENCE)


class Stop(TrainerCallback):
    """Save and stop at an event of the step after `step`, as a handler of SIGTERM has it done."""

    def __init__(self, step, event):
        self.step, self.trainer = step, None
        setattr(self, event, self.stop)

    def stop(self, args, state, control, **_):
        if state.global_step == self.step and not control.should_training_stop:
            control.should_training_stop = True
            self.trainer._save_checkpoint(self.trainer.model, None)  # as transformers' own JIT callback does


class Settle(TrainerCallback):
    """Each save has committed or failed before the next step, and nobody has been told."""

    trainer = None

    def on_step_begin(self, *_, **__):
        newest = self.trainer._ckptd.checkpoints._newest
        eventually(lambda: not newest or newest.done())


class Die(TrainerCallback):
    """Be killed once a number of steps are complete, and what has been saved is with the daemon."""

    trainer = None

    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            self.trainer._ckptd.checkpoints.opened.wait()
            self.trainer.accelerator.wait_for_everyone()
            die()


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


def train(store, *, seed=0, resume=None, kill=None, hold=None, lora=False, scores=None, extra=None, **options):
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
    callbacks += [extra := Settle() if extra == "settle" else Stop(*extra)] if extra else []
    callbacks += [extra := Die(options.pop("die_at"))] if "die_at" in options else []
    given = {"train_dataset": data, "callbacks": callbacks}
    given |= {"hold_every": options.pop("hold_every")} if "hold_every" in options else {}
    if scores:
        defaults |= {"eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": "score"}
        defaults |= {"load_best_model_at_end": True, "restore_callback_states_from_checkpoint": True}
        callbacks.append(EarlyStoppingCallback(2))
        given |= {"eval_dataset": data[:4], "compute_metrics": lambda _: {"score": scores[trainer.state.global_step]}}
    arguments = TrainingArguments(**defaults | options)
    trainer = (
        CkptdTrainer(model, arguments, run="run", store=store, **given) if store else Trainer(model, arguments, **given)
    )
    if extra:
        extra.trainer = trainer
    # Each rank has its own streams, and a resumed job starts from other ones and other weights.
    seed_all(seed + arguments.process_index)
    for parameter in model.parameters() if seed else ():
        parameter.data.add_(parameter.requires_grad)
    trainer.train(resume_from_checkpoint=resume)
    state = frozen_copy({"model": model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler})
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return state | {"losses": losses, "taken": counter.taken}


def train_resnet(store, method, *, seed=0, resume=None, stop=None, **options):
    """PEFT on a model with BatchNorm. The first evaluation is the best. Only the adapters depend on `seed`."""
    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", num_labels=2)
    model = ResNetForImageClassification(config)
    data = [{"pixel_values": torch.randn(3, 8, 8) + 3, "labels": index % 2} for index in range(32)]
    torch.manual_seed(seed)
    if method == "shira":  # its mask is random, and in no state_dict
        model = peft.get_peft_model(model, peft.ShiraConfig(r=1, target_modules=["classifier.1"]))
    else:
        lora = {"r": 2, "target_modules": ["convolution"], "init_lora_weights": False}
        saved = {"modules_to_save": ["classifier", "normalization"]} if method == "modules" else {}
        model = peft.get_peft_model(model, peft.LoraConfig(**lora, **saved))
    if method == "frozen":
        model.add_adapter("other", peft.LoraConfig(**lora))
        for name, parameter in model.named_parameters():
            parameter.requires_grad &= "lora_A" not in name
    size = dist.get_world_size() if dist.is_initialized() else 1
    defaults = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    defaults |= {"label_names": ["labels"], "use_cpu": True, "disable_tqdm": True, "report_to": []}
    arguments = TrainingArguments("out", ddp_backend="gloo" if size > 1 else None, **defaults | options)
    given = {"eval_dataset": data, "compute_metrics": lambda _: {"score": -trainer.state.global_step}}
    callbacks = [Stop(*stop)] if stop else []
    trainer = CkptdTrainer(model, arguments, train_dataset=data, callbacks=callbacks, run="run", store=store, **given)
    for callback in callbacks:
        callback.trainer = trainer
    trainer.train(resume_from_checkpoint=resume)
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    return frozen_copy({"model": model}) | {"first": losses[:1], "final": trainer.evaluate()["eval_loss"]}
