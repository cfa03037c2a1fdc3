import work
from pydantic import BaseModel


class Question(BaseModel):
    query: str
    documents: list[str] = []
    task: str = ""


def predict(batch: list[Question]):
    return [work.run(work.prepare(each.query)) for each in batch]
