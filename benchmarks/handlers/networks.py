"""The models that every server runs. Seeded, so that all give the same answers."""

import torch


def mlp() -> torch.nn.Module:
    return _seeded(torch.nn.Linear(32, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))


def deep(width: int) -> torch.nn.Module:
    """Forty operations, each of which gives up the GIL and waits to get it back."""
    hidden = [layer for _ in range(19) for layer in (torch.nn.Linear(width, width), torch.nn.Tanh())]
    return _seeded(torch.nn.Linear(32, width), *hidden, torch.nn.Linear(width, 10))


def _seeded(*layers: torch.nn.Module) -> torch.nn.Module:
    """With a generator of its own, since a model that seeds the shared one cannot run in a thread."""
    generator = torch.Generator().manual_seed(0)
    for layer in layers:
        for parameter in layer.parameters():
            bound = layer.in_features**-0.5  # As in torch's own initialisation.
            torch.nn.init.uniform_(parameter, -bound, bound, generator)
    return torch.nn.Sequential(*layers).eval()


def predict(model: torch.nn.Module, bodies: list[dict]) -> list[dict]:
    with torch.inference_mode():
        return [{"y": y} for y in model(torch.tensor([body["x"] for body in bodies])).tolist()]
