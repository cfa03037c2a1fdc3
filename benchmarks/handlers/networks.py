"""The models that every server runs. Seeded, so that all give the same answers."""

import torch


def mlp() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)).eval()


def deep(width: int) -> torch.nn.Module:
    """Forty operations, each of which gives up the GIL and waits to get it back."""
    torch.manual_seed(0)
    hidden = [layer for _ in range(19) for layer in (torch.nn.Linear(width, width), torch.nn.Tanh())]
    return torch.nn.Sequential(torch.nn.Linear(32, width), *hidden, torch.nn.Linear(width, 10)).eval()


def predict(model: torch.nn.Module, bodies: list[dict]) -> list[dict]:
    with torch.inference_mode():
        return [{"y": y} for y in model(torch.tensor([body["x"] for body in bodies])).tolist()]
