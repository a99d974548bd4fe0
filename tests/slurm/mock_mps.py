"""A stand-in for nvidia-cuda-mps-control that records what it is asked.

Run as a program it is the daemon (with -f) or its client; `MockMPS` puts it on a PATH.
"""

import json
import os
import shlex
import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path


class MockMPS:
    def __init__(self, directory):
        self.base = Path(tempfile.mkdtemp(prefix="mps-test-"))  # Short: sockets go there.
        self._record = directory / "mps.jsonl"
        self._record.touch()
        program = directory / "bin" / "nvidia-cuda-mps-control"
        program.parent.mkdir()
        program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", __file__])} "$@"\n')
        program.chmod(0o755)
        lister = program.with_name("nvidia-smi")  # MOCK_ALLOWED_GPU stands for a device cgroup
        lister.write_text('#!/bin/sh\n[ "$1" = -L ] && echo "GPU 0: Mock (UUID: GPU-${MOCK_ALLOWED_GPU-0})"\n')
        lister.chmod(0o755)
        self.environment = {
            "PATH": f"{program.parent}:{os.environ['PATH']}",
            "MPS_TMPDIR": str(self.base),
            "MOCK_MPS_RECORD": str(self._record),
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self.running():
            os.kill(pid, signal.SIGKILL)
        shutil.rmtree(self.base)

    def _events(self):
        return [json.loads(line) for line in self._record.read_text().splitlines()]

    def requests(self, host=None):
        return [event["request"] for event in self._events() if host in (None, event["host"])]

    def daemons(self):
        return [event for event in self._events() if event["request"] == "start"]

    def running(self):
        return [daemon["pid"] for daemon in self.daemons() if self._is_ours(daemon["pid"])]

    def leftovers(self):
        return [*self.running(), *self.base.iterdir()]

    def _is_ours(self, pid):
        try:
            return os.fsencode(self._record) in Path(f"/proc/{pid}/environ").read_bytes()
        except OSError:
            return False


def record(request):
    event = {
        "request": request,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "parent": os.getppid(),
        "pipe": os.environ["CUDA_MPS_PIPE_DIRECTORY"],
        "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
    }
    with open(os.environ["MOCK_MPS_RECORD"], "a") as file:
        file.write(json.dumps(event) + "\n")


def serve(address):
    fault = os.environ.get("MOCK_MPS_FAULT")
    if fault == "no-start":
        sys.exit("the mock has no GPU")
    if fault == "stuck":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    record("start")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address)
        server.listen()
        while True:
            with server.accept()[0] as client:
                request = client.recv(256).decode().strip()
                if request != "get_server_list":
                    record(request)
            if request == "quit" and fault != "stuck":
                return


def ask(address):
    with socket.socket(socket.AF_UNIX) as client:
        if client.connect_ex(address):
            sys.exit("Cannot find MPS control daemon process")
        client.sendall(sys.stdin.buffer.read())
        client.recv(1)


if __name__ == "__main__":
    {(): ask, ("-f",): serve}[tuple(sys.argv[1:])](os.environ["CUDA_MPS_PIPE_DIRECTORY"] + "/control")
