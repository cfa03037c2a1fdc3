"""The model that calls the others."""

import relight


async def predict(model: str, body: dict):
    return await relight.model(model).apredict(body)
