"""What to try next, for the failures that people meet most."""

import re
import shlex
import sys

from workers.failures import Failure

_DISTRIBUTIONS = {  # Where a module is not named like the package that has it.
    "PIL": "pillow",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "sentence_transformers": "sentence-transformers",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
_BY_MESSAGE = {
    r"weights_only|holds more than weights": (
        "torch refused a pickle, since loading one can run any code. Save the state_dict() alone. If you "
        "trust the file, pass --trust-pickle, or weights_only=False to your handler's own torch.load."
    ),
    r"loading state_dict|size mismatch for|(Missing|Unexpected) key\(s\)": (
        "The state dict does not match the model's class: they come from different versions of the model, "
        "or the weights were saved from a wrapper that prefixes their names, as DataParallel does."
    ),
    r"No such file or directory|is not in the archive|FileNotFoundError": (
        "A file is missing from the model's folder. An archive holds only what was packed into it: pack "
        "the whole folder, or add the file with --extra-files. Open it from the model's directory."
    ),
}


def hint_for(failure: Failure) -> str:
    if module := failure.missing_package:
        pip = f"{shlex.quote(sys.executable)} -m pip"  # A bare `pip` may belong to another environment.
        return (
            f"Install the missing package: {pip} install {_DISTRIBUTIONS.get(module, module)}\n"
            "If the model has a requirements.txt, --install-requirements installs that.\n"
            f"If {module} is your own code, put it beside the handler, or pack it with --extra-files."
        )
    text = f"{failure.type}: {failure.message}"
    return next((hint for pattern, hint in _BY_MESSAGE.items() if re.search(pattern, text)), "")
