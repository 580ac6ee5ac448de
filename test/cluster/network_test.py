"""A server on two machines, which are network namespaces joined by a veth pair. It needs root.

The test runs in namespaces of its own making, so it changes nothing on the real machine.
"""

import json
import os
import shutil
import subprocess
import sys
import unittest
from pathlib import Path

from harness import DATA, SCRATCH, STORIES, Server
from launcher import HOST, JOB_ENVIRONMENT, MPIEXEC

FIRST, SECOND = "10.77.0.1", "10.77.0.2"


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def sent_bytes():
    links = json.loads(subprocess.check_output(["ip", "-json", "-stats", "link", "show", "near"]))
    return links[0]["stats64"]["tx"]["bytes"]


class TwoMachines(unittest.TestCase):
    def test_openais_client_gets_the_text_of_one_process(self):
        shell(f"""
            mount -t tmpfs none /run
            hostname first
            ip link set lo up
            ip netns add second
            ip link add near type veth peer name far netns second
            ip address add {FIRST}/24 dev near
            ip link set near up
            ip -n second address add {SECOND}/24 dev far
            ip -n second link set far up
            ip -n second link set lo up""")
        # Stands in for ssh, whose first argument is the machine.
        remote_shell = SCRATCH / "enter-second"
        remote_shell.write_text(
            "#!/bin/sh\nshift\n"
            'exec ip netns exec second unshare --uts sh -c "hostname second; $*"\n'
        )
        remote_shell.chmod(0o755)
        environment = JOB_ENVIRONMENT | {
            "OMPI_MCA_plm_rsh_agent": str(remote_shell),
            "OMPI_MCA_btl": "self,tcp",
        }
        serve = [HOST, "serve", "--cluster", "-m", STORIES, "--port", "0", "--plugin-dir", SCRATCH]
        command = [MPIEXEC, "-n", "2", "--host", f"{FIRST},{SECOND}", *serve]
        known = json.loads((Path(DATA) / "expected.json").read_text())["models"][0]

        from openai_test import connect

        with (
            Server(command=command, environment=environment, must_end_well=False) as server,
            connect(server) as client,
        ):
            self.assertRegex(server.log, "rank 0 on first, .*\nrank 1 on second, ")
            before = sent_bytes()
            answer = client.completions.create(
                model="any", prompt=known["prompt"], temperature=0, max_tokens=32, n=4
            )
            self.assertEqual(
                [choice.text for choice in answer.choices], [known["expected_text"]] * 4
            )
            self.assertGreater(sent_bytes() - before, 4 * 31 * 64 * 4)  # a row of floats a token


if __name__ == "__main__":
    if os.geteuid() != 0 or not shutil.which("ip") or not (DATA and STORIES.exists()):
        print("Test skipped: it needs root, iproute2 and BACKPLANE_TEST_DATA")
    elif "--inside" in sys.argv:
        unittest.main(argv=sys.argv[:1])
    else:
        own_namespaces = ["unshare", "--net", "--mount", "--uts"]
        sys.exit(subprocess.call([*own_namespaces, sys.executable, "-B", __file__, "--inside"]))
