"""The model that the others call. Its answers come back in another order than its calls."""

import asyncio


async def predict(text: str) -> str:
    await asyncio.sleep(ord(text[-1]) % 4 / 200)
    return text[::-1]
