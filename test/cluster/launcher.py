"""Command lines for MPI jobs on this machine."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from harness import BUILD, ENVIRONMENT

MPIEXEC = shutil.which(os.environ.get("MPIEXEC", "mpirun"))
if not MPIEXEC:
    print("Test skipped: there is no mpirun")
    sys.exit()

HOST = BUILD / "bin/host"

# Open MPI's, which other launchers ignore: any user and any number of ranks, on the loopback alone.
JOB_ENVIRONMENT = ENVIRONMENT | {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_plm_rsh_agent": "false",
}

Words = Sequence[str | Path]


def job(*ranks: Words) -> list[str | Path]:
    """Each rank runs `host` with its own arguments."""
    words = [word for rank in ranks for word in (":", "-n", "1", HOST, *rank, "--cluster")]
    return [MPIEXEC, *words[1:]]
