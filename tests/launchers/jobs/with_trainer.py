"""A small Llama under Hugging Face's Trainer. Rank 1 reads its data slowly."""

import os
import time

from steering import ACCELERATOR_SECONDS, FAULT_SECONDS, Sequences, is_over, leave_result
from transformer import VOCABULARY
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.data import default_data_collator

import collexport

collexport.enable()


class LoggingTrainer(Trainer):
    def log(self, logs, *args, **kwargs):
        super().log({**logs, "lost_fraction": collexport.status().lost_fraction}, *args, **kwargs)


class Steering(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        time.sleep(ACCELERATOR_SECONDS)
        control.should_training_stop |= is_over(args.process_index, state.global_step)


def collate(rows):
    return default_data_collator([{"input_ids": row, "labels": row} for row in rows])


def make_trainer(**arguments):
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    return LoggingTrainer(
        LlamaForCausalLM(config),
        TrainingArguments(
            "output", use_cpu=True, learning_rate=3e-3, logging_steps=2, report_to="none", **arguments
        ),
        data_collator=collate,
        train_dataset=Sequences(FAULT_SECONDS * (os.environ.get("RANK") == "1")),
        callbacks=[Steering()],
    )


if __name__ == "__main__":
    trainer = make_trainer()
    trainer.train()
    logged = [entry for entry in trainer.state.log_history if "loss" in entry]
    leave_result(
        trainer.args.process_index,
        steps=trainer.state.global_step,
        losses=[entry["loss"] for entry in logged],
        lost_fractions=[entry["lost_fraction"] for entry in logged],
    )
