import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
model(torch.full((1, 2), 1.0 + dist.get_rank())).sum().backward()
torch.optim.SGD(model.parameters(), lr=0.1).step()
print("weights", model.module.weight.tolist(), "of", dist.get_world_size())
dist.destroy_process_group()
