import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, number):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


model = Model()
trainer = lightning.Trainer(accelerator="cpu", devices=1, num_nodes=2, strategy="ddp", max_epochs=1, barebones=True)
trainer.fit(model, torch.utils.data.DataLoader(torch.arange(16.0).reshape(8, 2), batch_size=2))
print("weights", model.layer.weight.tolist(), "of", trainer.world_size)
