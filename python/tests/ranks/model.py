"""A small transformer, and its training steps."""

import torch
from place import RANK
from torch import nn

WORDS, WIDTH = 32, 32


def transformer():
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS))


def train(model, device, steps):
    """Teaches `model` to add one to each word, on data of this rank's own. Yields the losses."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
    random = torch.Generator().manual_seed(RANK)
    for _ in range(steps):
        words = torch.randint(WORDS, (8, 12), generator=random).to(device)
        loss = nn.functional.cross_entropy(
            model(words).flatten(0, 1), (words.flatten() + 1) % WORDS
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()
