"""A SeaweedFS server on loopback, behind a gate that a test can shut."""

import json
import select
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

KEY, SECRET = "test-key", "test-secret-7f3a"


class Gate(socketserver.ThreadingTCPServer):
    """Forwards to `target` while it is open, and otherwise sends `refusal` and drops them."""

    daemon_threads, is_open, request_queue_size = True, True, 128
    refusal = b""

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.target, self.url = target, f"http://127.0.0.1:{self.server_address[1]}"

    def finish_request(self, near, _):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for end in select.select([near, far], [], [])[0]:
                    if not (data := end.recv(2**20)) or not self.is_open:
                        return near.sendall(self.refusal if data else b"")
                    (far if end is near else near).sendall(data)


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


@contextmanager
def serving(folder):
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    identity["actions"] = ["Admin", "Read", "Write", "List"]
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(parts, free_ports(len(parts)), strict=True))
    command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=20"]
    command += ["-master.peers=none", "-s3.port.iceberg=0", f"-s3.config={folder / 's3.json'}"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as server,
        Gate(ports["s3.port"]) as gate,
    ):
        threading.Thread(target=gate.serve_forever, daemon=True).start()
        try:
            while server.poll() is None and not listening(gate.target):
                time.sleep(0.1)
            assert server.poll() is None, (folder / "log").read_text()
            yield gate
        finally:
            gate.shutdown()
            server.kill()


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
