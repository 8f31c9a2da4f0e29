"""Train a ResNet with mixed precision and an EMA copy, keep the best by validation, and stop cleanly on SIGTERM.

python examples/resnet.py                    # send it SIGTERM at any time
python examples/resnet.py --data-parallel    # resumes
python examples/resnet.py --evaluate best    # needs no daemon
"""

import argparse
import sys

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset

from ckptd_client import Client, Loader, load_into

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--name", default="resnet", help="of the run")
parser.add_argument("--store", help="by default CKPTD_STORE, else ./checkpoints")
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--samples", type=int, default=1024)
parser.add_argument("--width", type=int, default=16)
parser.add_argument("--data-parallel", action="store_true")
parser.add_argument("--evaluate", metavar="SNAPSHOT", help="best, latest, a step or a tag")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.path = nn.Sequential(convolution(inputs, outputs, 3, 2), nn.ReLU(), convolution(outputs, outputs, 3))
        self.shortcut = convolution(inputs, outputs, 1, 2)

    def forward(self, images):
        return (self.path(images) + self.shortcut(images)).relu()


def resnet(width):
    body = convolution(3, width, 3), nn.ReLU(), Block(width, 2 * width), Block(2 * width, 4 * width)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(4 * width, 10))


def images(count, seed):
    """Ten textures under heavy noise."""
    textures = torch.randn(10, 3, 4, 4, generator=torch.Generator().manual_seed(0)).repeat(1, 1, 4, 4)
    labels = torch.arange(count) % 10
    noise = torch.randn(count, 3, 16, 16, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(textures[labels] + 4 * noise, labels)


@torch.no_grad()
def validate(model):
    inputs, labels = (each.to(device) for each in images(args.samples // 4, seed=2).tensors)
    scores = model.eval()(inputs)
    accuracy = (scores.argmax(1) == labels).float().mean()
    return {"val_loss": nn.functional.cross_entropy(scores, labels).item(), "accuracy": accuracy.item()}


torch.manual_seed(0)
net = resnet(args.width).to(device)
ema = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)

if args.evaluate:
    loaded = load_into({"ema": ema}, f"{args.name}@{args.evaluate}", store=args.store)
    print(f"epoch {loaded.epoch}: {validate(ema)}")
    sys.exit()

model = nn.DataParallel(net) if args.data_parallel else net
loader = Loader(images(args.samples, seed=1), batch_size=32, shuffle=True, num_workers=1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=args.epochs * len(loader))
scaler = torch.amp.GradScaler(device)
state = {"model": model, "ema": ema, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "loader": loader}

with Client(args.name, store=args.store, keep_last=1, keep_best=2, best="val_loss:min") as client:
    resumed = client.restore(state)
    step = resumed.step if resumed else 0
    while loader.epoch < args.epochs:
        for inputs, labels in loader:
            with torch.autocast(device, torch.float16):
                loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            ema.update_parameters(net)
            step += 1
            if client.should_stop():
                client.save(state, step=step, epoch=loader.epoch)
                print(f"preempted at step {step}")
                sys.exit()
        metrics = validate(ema)
        client.save(state, step=step, epoch=loader.epoch, metrics=metrics)
        print(f"epoch {loader.epoch}: {metrics}", flush=True)
