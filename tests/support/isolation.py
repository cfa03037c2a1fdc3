"""Run tests where no packet can leave, and report each attempt to send one.

The tests get a network of their own, which has only a loopback interface. strace follows every process that
they start, so it sees native code as well as Python's sockets.
"""

import ipaddress
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.server import ROOT
from ts._telemetry import OPT_OUTS

# Its own process ids too, so that everything ends with the test.
UNSHARE = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
STRACE = ["strace", "-f", "-qq", "--seccomp-bpf", "--signal=none", "--trace=connect,sendto,sendmsg,sendmmsg"]
# A name that is not in `hosts` goes to port 53, and not to a daemon of the machine's, which could reach out.
ETC = {
    "hosts": f"127.0.0.1 localhost {socket.gethostname()}\n::1 localhost\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "resolv.conf": "nameserver 127.0.0.1\n",
}
SET_UP = """
    set -e
    ip link set lo up
    for file in "$HOME"/etc/*; do mount --bind "$file" "/etc/${file##*/}"; done
    if [ -d /run/nscd ]; then mount -t tmpfs none /run/nscd; fi
    exec "$@"
"""
DESTINATION = re.compile(r'sin6?_port=htons\((\d+)\), [^"}]*"([^"]+)"')


def run_isolated(tests, env=None, home_files=None):
    """Require that `tests` pass. Return each `address:port` that was beyond loopback, or a name server."""
    with tempfile.TemporaryDirectory(prefix="rl", dir="/tmp") as home:  # Short: Ray puts sockets in it.
        Path(home, "etc").mkdir()
        for name, text in ({f"etc/{name}": text for name, text in ETC.items()} | (home_files or {})).items():
            Path(home, name).write_text(text)
        trace = Path(home, "trace")
        inner = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=short", *tests]
        command = [*UNSHARE, "sh", "-c", SET_UP, "sh", *STRACE, "-o", trace, "tini", "-s", "--", *inner]
        own = {"PATH": os.environ["PATH"], "HOME": home, "TMPDIR": home, "RAY_TMPDIR": home}
        assert subprocess.run(command, cwd=ROOT, env=own | (env or {})).returncode == 0
        called = {(_address(address), port) for port, address in DESTINATION.findall(trace.read_text())}
    assert called, "strace did not even see the tests' own requests"
    local = {address for address, _ in called if address.is_loopback or address.is_unspecified}
    return {f"{address}:{port}" for address, port in called if port == "53" or address not in local}


def require_isolation(monkeypatch):
    """For the tests inside. What they start then gets no opt-out from them, and must set its own."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "only `run_isolated` may run this file"
    for name in OPT_OUTS:
        monkeypatch.delenv(name)


def _address(text):
    """gRPC gives IPv4 addresses in their IPv6 form."""
    address = ipaddress.ip_address(text)
    return getattr(address, "ipv4_mapped", None) or address
