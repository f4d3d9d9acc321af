import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
layer = torch.nn.Linear(2, 1)
model, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), lr=0.1))
accelerator.backward(model(torch.full((1, 2), 1.0 + accelerator.process_index)).sum())
optimizer.step()
print("weights", layer.weight.tolist(), "of", accelerator.num_processes)
accelerator.end_training()
