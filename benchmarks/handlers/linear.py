import torch

model = torch.nn.Linear(4, 2)


def predict(batch):
    return model(torch.tensor(batch)).tolist()
