"""A small decoder-only transformer."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional


class Shape(NamedTuple):
    layers: int
    width: int
    head_width: int
    vocabulary: int
    length: int


TINY = Shape(layers=4, width=32, head_width=8, vocabulary=64, length=8)
SMALL = Shape(layers=4, width=768, head_width=64, vocabulary=8192, length=512)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self.head_width = shape.width, shape.head_width
        self.attention_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 4 * width, bias=False)
        self.contract = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(x)
        attended = functional.scaled_dot_product_attention(
            self._heads(self.query(normed)),
            self._heads(self.key(normed)),
            self._heads(self.value(normed)),
            is_causal=True,
        )
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.contract(functional.gelu(self.expand(self.mlp_norm(x))))

    def _heads(self, x: torch.Tensor) -> torch.Tensor:
        """Split the features into heads, of which tensor parallelism leaves a rank only some."""
        return x.unflatten(-1, (-1, self.head_width)).transpose(1, 2)


def transformer(shape: Shape, device: torch.device, seed: int = 0) -> nn.Sequential:
    """Return the model, with weights that are the same on every rank."""
    torch.manual_seed(seed)
    with device:
        return nn.Sequential(
            nn.Embedding(shape.vocabulary, shape.width),
            *(Block(shape) for _ in range(shape.layers)),
            nn.LayerNorm(shape.width),
            nn.Linear(shape.width, shape.vocabulary, bias=False),
        )


def blocks(model: nn.Sequential) -> list[Block]:
    return [module for module in model if isinstance(module, Block)]


def batch(shape: Shape, sequences: int, device: torch.device, seed: int = 0) -> torch.Tensor:
    """Return random sequences, each a token longer than the model's input."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(shape.vocabulary, (sequences, shape.length + 1), generator=generator).to(device)


def loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the cross entropy. The tokens' losses are averaged in float64, so that their order does not show."""
    each = functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return each.mean(dtype=torch.float64)
