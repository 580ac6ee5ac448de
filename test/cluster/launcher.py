"""Command lines for MPI jobs on this machine."""

import os
import shlex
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


def job_of_programs(*ranks: Words) -> list[str | Path]:
    """A shell picks each rank's command, since Debian 13's mpirun crashes on `A : B`."""
    commands = (shlex.join(map(str, [*rank, "--cluster"])) for rank in ranks)
    cases = " ".join(f"{index}) exec {command};;" for index, command in enumerate(commands))
    script = f"case ${{PMIX_RANK:-$PMI_RANK}} in {cases} esac"
    return [MPIEXEC, "-n", str(len(ranks)), "sh", "-c", script]


def job(*ranks: Words) -> list[str | Path]:
    """Each rank runs `host` with its own arguments."""
    return job_of_programs(*([HOST, *rank] for rank in ranks))
