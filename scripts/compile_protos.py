"""Rebuild the descriptor set that the gRPC services load. Run it after editing a .proto file.

python scripts/compile_protos.py [OUTPUT]
"""

import subprocess
import sys
from pathlib import Path

PROTO_DIR = Path(__file__).resolve().parents[1] / "app" / "api" / "grpc" / "proto"


def main() -> int:
    output = Path(sys.argv[1]) if len(sys.argv) > 1 else PROTO_DIR / "services.binpb"
    sources = sorted(path.name for path in PROTO_DIR.glob("*.proto"))
    options = [f"--proto_path={PROTO_DIR}", "--include_imports", f"--descriptor_set_out={output}"]
    return subprocess.call([sys.executable, "-m", "grpc_tools.protoc", *options, *sources])


if __name__ == "__main__":
    sys.exit(main())
