from pathlib import Path

from examples.archiver import archive_hub_model, main

REPOSITORY = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def build(store: Path) -> Path:
    """Pack DistilBERT, tuned on SST-2, as sentiment.mar."""
    return archive_hub_model(store, "sentiment", REPOSITORY, Path(__file__).parent)


if __name__ == "__main__":
    main(build)
