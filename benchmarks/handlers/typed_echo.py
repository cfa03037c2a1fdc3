from pydantic import BaseModel


class Message(BaseModel):
    id: int
    text: str


def predict(batch: list[Message]) -> list[Message]:
    return batch
