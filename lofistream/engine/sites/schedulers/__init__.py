"""What differs between batch systems."""

from lofistream.engine.sites.schedulers.base import Scheduler
from lofistream.engine.sites.schedulers.lsf import Lsf
from lofistream.engine.sites.schedulers.pbs import Pbs
from lofistream.engine.sites.schedulers.sge import Sge
from lofistream.engine.sites.schedulers.slurm import Slurm

SCHEDULERS: dict[str, Scheduler] = {"slurm": Slurm(), "pbs": Pbs(), "lsf": Lsf(), "sge": Sge()}
