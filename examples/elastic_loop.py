"""A loop that goes on when a rank is lost, and gives a faster rank more of each batch."""

import torch
from torch import nn

import gradwire

job = gradwire.ElasticJob()  # gradwire
images = gradwire.data.open_dataset(gradwire.data.SAMPLE)

model = nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
model.to(job.device)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
optimizer = gradwire.DistributedOptimizer(optimizer, model)  # gradwire
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
loader = gradwire.GlobalLoader(images, optimizer, batch_size=128, balance=True)  # gradwire


def train():
    for epoch in range(loader.epoch, 5):  # gradwire
        for batch in loader:
            for x, y in batch:  # gradwire
                logits = model(x.to(job.device) / 255)
                loss = nn.functional.cross_entropy(logits, y.to(job.device))
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
        if job.rank == 0:
            print(f"epoch {epoch} ended on {job.size} ranks")


job.run(train, loader, scheduler=scheduler)  # gradwire
if job.rank == 0:
    x, y = next(iter(torch.utils.data.DataLoader(images, 1000)))
    print(f"accuracy {(model(x.to(job.device) / 255).argmax(1).cpu() == y).float().mean():.3f}")
