import os

import lightning
import torch
from proof import Model, report, samples


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_end(self):
        report(self.model)


devices = int(os.environ["LOCAL_WORLD_SIZE"])
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=devices, num_nodes=2, max_epochs=1, **quiet)
trainer.fit(Module(), torch.utils.data.DataLoader(samples(), batch_size=4))
