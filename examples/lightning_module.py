"""A Lightning run on a feed, which resumes from its checkpoint on any number of devices.

python examples/lightning_module.py out
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from tiny_llama import held_out_recipe, tiny_llama, training_recipe

import stepfeed as sf
from stepfeed.integrations.lightning import FeedModule


class LanguageModel(FeedModule):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


folder = sys.argv[1]
layout = sf.Layout(max_tokens=512, packed=True)
module = LanguageModel(
    tiny_llama(),
    sf.Feed(training_recipe(), layout),
    val_feed=sf.Feed(held_out_recipe(), layout),
    max_grad_norm=1.0,
)
trainer = lightning.Trainer(
    max_epochs=1,
    val_check_interval=10,
    log_every_n_steps=10,
    logger=CSVLogger(folder),
    callbacks=ModelCheckpoint(folder, every_n_train_steps=10, save_last=True),
)
trainer.fit(module, ckpt_path="last")
[metrics] = trainer.validate(module, verbose=False)
trainer.print(f"held-out loss {metrics['val_loss']:.3f}")
