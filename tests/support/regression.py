"""The smallest Lightning fit, run in the test's own process."""

import lightning
import torch
from torch import nn


class Regression(lightning.LightningModule):
    def __init__(self, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.layer = nn.Linear(2, 1)

    def training_step(self, batch, _):
        return self.layer(batch).square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


def fit(folder, epochs, *callbacks, resume=None, make=Regression):
    torch.manual_seed(0)
    module, data = make(), torch.utils.data.DataLoader(torch.randn(3, 2))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(default_root_dir=folder, max_epochs=epochs, callbacks=list(callbacks), **quiet)
    trainer.fit(module, data, data, ckpt_path=resume)
    return trainer
