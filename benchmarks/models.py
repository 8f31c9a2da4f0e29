"""Models for the benchmark, in plain torch. Each has a tiny form for `--quick`."""

import torch
import torch.distributed as dist
from torch import Tensor, nn


class GPT2(nn.Module):
    """GPT-2 small. With AdamW it is 1.49 GB in 584 tensors."""

    def __init__(self, quick: bool) -> None:
        super().__init__()
        words, width, depth = (501, 48, 2) if quick else (50257, 768, 12)
        self.words = nn.Embedding(words, width)
        self.places = nn.Embedding(1024, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 12, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(depth)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        hidden = self.words(tokens) + self.places.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.linear(nn.functional.layer_norm(hidden, hidden.shape[-1:]), self.words.weight)


def replicated_gpt2(quick: bool) -> nn.Module:
    torch.manual_seed(0)  # Replicas hold the same optimizer state.
    return nn.parallel.DistributedDataParallel(GPT2(quick))


def sharded_gpt2(quick: bool) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    model, mesh = GPT2(quick), dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh)
    return model


def lora(quick: bool) -> nn.Module:
    """The tensors of a frozen GPT-2 with adapters among them that make up 2% of the weights."""
    model = GPT2(quick).requires_grad_(False)
    width, rank = model.words.embedding_dim, 1 if quick else 22
    for block in model.blocks:
        for name, wide in ("attention", 3 * width), ("up", 4 * width), ("down", 4 * width):
            block.add_module(f"lora_{name}", nn.Sequential(nn.Linear(width, rank, False), nn.Linear(rank, wide, False)))
    return model


def resnet50(quick: bool) -> nn.Module:
    """The tensors of ResNet-50, with its BatchNorm buffers. It has no forward pass."""

    def convolution(inputs: int, outputs: int, kernel: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, bias=False), nn.BatchNorm2d(outputs))

    base = inputs = 4 if quick else 64
    layers = nn.ModuleList([convolution(3, base, 7)])
    for stage, blocks in enumerate((1, 1) if quick else (3, 4, 6, 3)):
        width = base << stage
        layers.append(convolution(inputs, 4 * width, 1))
        for _ in range(blocks):
            layers.extend([convolution(inputs, width, 1), convolution(width, width, 3)])
            layers.append(convolution(width, inputs := 4 * width, 1))
    return layers.append(nn.Linear(inputs, 1000))


def experts(quick: bool) -> nn.Module:
    """The tensors of a mixture of experts: 12 layers of 64, in matrices of 176 kB. It has no forward pass."""
    width, hidden, layers, count = (16, 11, 2, 4) if quick else (256, 176, 12, 64)

    def expert() -> nn.Module:
        sides = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        return nn.ModuleDict({name: nn.Linear(*each, bias=False) for name, each in sides.items()})

    def layer() -> nn.Module:
        shared = {"attention": nn.MultiheadAttention(width, 4), "router": nn.Linear(width, count)}
        return nn.ModuleDict(shared | {"experts": nn.ModuleList(expert() for _ in range(count))})

    return nn.ModuleList(layer() for _ in range(layers))


def embedding(quick: bool) -> nn.Module:
    """A recommender that is nearly all one table."""
    table = nn.Embedding(1000 if quick else 1_500_000, 67)
    return nn.Sequential(table, nn.Linear(67, 256), nn.ReLU(), nn.Linear(256, 1))


def flat(parameters: int, elements: int) -> nn.Module:
    """Equal float32 parameters. AdamW makes four tensors of each, and three times the bytes."""
    return nn.ParameterList(nn.Parameter(torch.empty(elements)) for _ in range(parameters))
