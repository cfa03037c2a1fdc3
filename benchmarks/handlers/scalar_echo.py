def predict(id: int, text: str) -> dict[str, int | str]:
    return {"id": id, "text": text}
