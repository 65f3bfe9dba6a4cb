"""The private folder through which nodes find the scheduler and get the run's key."""

import json
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lofistream.engine.sites.sizing import Sizing
from lofistream.errors import ClusterError

if TYPE_CHECKING:
    from distributed import Security

SIZING = "sizing.json"
ENDED = "ended"  # made by a batch script, when the command that starts the nodes returns
_KEY = "key.json"
_FAILED = "failed-"


@dataclass(frozen=True)
class Meeting:
    folder: Path

    def write_sizing(self, sizing: Sizing) -> None:
        (self.folder / SIZING).write_text(json.dumps(asdict(sizing), indent=2) + "\n")

    def sizing(self) -> Sizing:
        return Sizing(**json.loads((self.folder / SIZING).read_bytes()))

    def offer_key(self, address: str, security: "Security") -> None:
        tls = security.get_tls_config_for_role("worker")
        offer = {"address": address, "key": tls["key"], "cert": tls["cert"], "issued": time.time()}
        self._put(_KEY, json.dumps(offer))

    def withdraw_key(self) -> None:
        (self.folder / _KEY).unlink(missing_ok=True)

    def await_key(self, seconds: float) -> tuple[str, "Security"]:
        """The scheduler's address, and what it takes to join it. The key stays in memory."""
        from distributed import Security

        deadline = time.monotonic() + seconds
        while _KEY not in self._names():
            if time.monotonic() > deadline:
                raise ClusterError(f"No scheduler appeared in {self.folder} within {seconds} s.")
            time.sleep(0.1)
        offer = json.loads((self.folder / _KEY).read_bytes())
        # On a node whose clock is behind, the certificate is not valid yet.
        time.sleep(min(max(offer["issued"] - time.time(), 0), seconds))
        return offer["address"], Security(
            require_encryption=True,
            tls_ca_file=offer["cert"],
            tls_worker_cert=offer["cert"],
            tls_worker_key=offer["key"],
            # A GPU worker runs the solvers, as a client.
            tls_client_cert=offer["cert"],
            tls_client_key=offer["key"],
        )

    def report_failure(self, node: str, cause: str) -> None:
        self._put(f"{_FAILED}{node}-{os.getpid()}", f"{node}: {cause}")

    def failures(self) -> list[str]:
        names = sorted(name for name in self._names() if name.startswith(_FAILED))
        return [(self.folder / name).read_text(encoding="utf-8") for name in names]

    def nodes_ended(self) -> bool:
        return ENDED in self._names()

    def _names(self) -> list[str]:
        """Listed, because NFS remembers for a minute that a file asked for by name was absent."""
        return os.listdir(self.folder)

    def _put(self, name: str, text: str) -> None:
        draft = self.folder / f".{name}"
        draft.touch(mode=0o600)
        draft.write_text(text, encoding="utf-8")
        draft.replace(self.folder / name)
