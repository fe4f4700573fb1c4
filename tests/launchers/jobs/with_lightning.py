"""`with_lightning.py STRATEGY FAULT`: the example transformer under Lightning, with a fault on rank 1."""

import gc
import sys
import time

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from steering import ACCELERATOR_SECONDS, FAULT_SECONDS, Sequences, is_over, leave_result, loss_of
from transformer import Transformer

import collexport

collexport.enable()


class Model(lightning.LightningModule):
    def __init__(self, fault=None):
        super().__init__()
        self.transformer, self.fault, self.losses, self.lost_fractions = Transformer(), fault, [], []

    def train_dataloader(self):
        is_slow = self.fault == "data_loading" and self.global_rank == 1
        return torch.utils.data.DataLoader(Sequences(FAULT_SECONDS * is_slow), batch_size=8, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)

    def training_step(self, tokens):
        loss = loss_of(self.transformer, tokens)
        time.sleep(ACCELERATOR_SECONDS)
        self.log("loss", loss)
        self.log("lost_fraction", collexport.status().lost_fraction)
        return loss

    def on_train_batch_end(self, *_):
        self.losses.append(self.trainer.callback_metrics["loss"].item())
        self.lost_fractions.append(self.trainer.callback_metrics["lost_fraction"].item())
        if self.fault == "gc" and self.global_rank == 1:
            gc.collect()
        self.trainer.should_stop = is_over(self.global_rank, self.global_step)

    def on_train_end(self):
        leave_result(
            self.global_rank, steps=self.global_step, losses=self.losses, lost_fractions=self.lost_fractions
        )


def make_trainer(**arguments):
    return lightning.Trainer(accelerator="cpu", max_epochs=1, logger=CSVLogger("logs"), **arguments)


if __name__ == "__main__":
    make_trainer(strategy=sys.argv[1], devices=2).fit(Model(sys.argv[2]))
