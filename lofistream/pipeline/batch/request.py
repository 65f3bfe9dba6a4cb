"""What is to be submitted."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lofistream.data.places import is_url
from lofistream.engine.execution import Execution
from lofistream.engine.resources import ALLOCATION_SHARE, Resources
from lofistream.engine.sites.settings import Site
from lofistream.engine.sites.sizing import Sizing
from lofistream.naming import digest


@dataclass(frozen=True)
class Request:
    pipeline: str
    out: str  # absolute, or a URL
    site: Site
    assignments: tuple[str, ...] = ()
    sweep: bool = False
    tasks: int | None = None  # of a job array
    scratch: str | None = None
    memory: str | None = None
    device_memory: str | None = None

    @property
    def name(self) -> str:
        """Of the job. Plain letters, since the scheduler puts it in places that we cannot quote."""
        stem = re.sub(r"[^A-Za-z0-9]+", "-", self.out.rstrip("/").rpartition("/")[2])[:24]
        return f"lofi-{stem.strip('-')}-{digest(self.out)[:6]}"

    @property
    def batch_folder(self) -> Path:
        """For the script and the logs, which a scheduler can keep only on a file system."""
        if is_url(self.out):
            return Path(self.site.shared_folder) / self.name
        return Path(self.out) / "batch"

    @property
    def has_site_workers(self) -> bool:
        """Whether the script starts workers. One node needs none, unless the site asks for them."""
        site = self.site
        return site.nodes > 1 or (not site.gpus and (site.workers or 1) > 1)

    @property
    def sizing(self) -> Sizing:
        return Sizing.of(self.site, with_client=True)

    def options(self) -> dict[str, Any]:
        """`Execution`'s keywords, except the cluster of workers that the script starts."""
        given = {
            "scratch": self.scratch,
            "memory": self.memory,
            "device_memory": self.device_memory,
        }
        if not self.has_site_workers:
            given["memory"] = self.memory or f"{int(ALLOCATION_SHARE * self.site.memory / 1e6)}MB"
            if self.site.gpus:
                given["cluster" if self.site.gpus > 1 else "device"] = "cuda"
        return {key: value for key, value in given.items() if value}

    def resources(self) -> Resources:
        """What the job will have."""
        options, site = self.options(), self.site
        spread = Execution(**options).with_budgets(self.sizing.resources())
        if self.has_site_workers:
            return spread
        return replace(
            spread,
            workers=max(site.gpus, 1),
            threads=site.cores // max(site.gpus, 1),
            memory=spread.worker_memory or 0,
            worker_memory=None,
            in_process=site.gpus < 2,
        )
