"""An ordinary DDP script, which knows nothing of gradwire. Start it with `gradwire run`."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

device = torch.device("cpu")
if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

# The task needs no download: the label says which of an input's first ten numbers is largest.
torch.manual_seed(0)
layers = [layer for width in (32, 512, 512, 512) for layer in (nn.Linear(width, 512), nn.GELU())]
model = DistributedDataParallel(nn.Sequential(*layers, nn.Linear(512, 10)).to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

samples = torch.Generator().manual_seed(dist.get_rank())
for step in range(1, 51):
    x = torch.randn(256, 32, generator=samples).to(device)
    loss = nn.functional.cross_entropy(model(x), x[:, :10].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if dist.get_rank() == 0 and step % 5 == 0:
        print(f"step {step} loss {loss.item():.4f}")
dist.destroy_process_group()
