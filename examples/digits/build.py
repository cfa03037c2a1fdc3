from pathlib import Path

from examples.archiver import archive, main

HERE = Path(__file__).parent
BUNDLED = HERE.parent.parent / "app" / "example"


def build(store: Path) -> Path:
    """Pack the bundled digit model as mnist.mar: a model file, a state dict and a handler."""
    return archive(
        store,
        "mnist",
        model_file=BUNDLED / "model.py",
        serialized_file=BUNDLED / "weights.pt",
        handler=HERE / "handler.py",
    )


if __name__ == "__main__":
    main(build)
