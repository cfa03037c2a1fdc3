from pathlib import Path

from examples.archiver import archive_hub_model, main

REPOSITORY = "distilbert/distilgpt2"


def build(store: Path) -> Path:
    """Pack DistilGPT2 as story.mar, which streams its text."""
    return archive_hub_model(store, "story", REPOSITORY, Path(__file__).parent)


if __name__ == "__main__":
    main(build)
