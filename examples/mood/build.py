from pathlib import Path

from examples.archiver import archive_workflow, main

HERE = Path(__file__).parent


def build(store: Path) -> Path:
    """Pack mood.war, a workflow in which sentiment.mar judges what story.mar writes."""
    return archive_workflow(store, "mood", HERE / "workflow.yaml", HERE / "functions.py")


if __name__ == "__main__":
    main(build)
