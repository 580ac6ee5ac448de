"""Three models that do not fit together, asked for in turn by 16 clients: pool_soak.py [SECONDS]"""

import re
import sys
from pathlib import Path

from harness import IS_SANITIZED
from model_folder import ask_in_turn, small_gpu_server

MAX_GROWTH_MIB = 16


def main(seconds: float) -> None:
    with small_gpu_server() as server:
        sizes = []
        answers = 0
        for _ in range(10):
            answers += ask_in_turn(server, clients=16, seconds=seconds / 10)
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            sizes.append(int(re.search(r"VmRSS:\s*(\d+)", status)[1]) >> 10)
    unloads = server.log.count("unloaded")
    print(f"{answers} answers, {unloads} unloads, resident MiB: {sizes}")
    assert unloads > 10
    assert IS_SANITIZED or max(sizes[2:]) <= sizes[1] + MAX_GROWTH_MIB


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 300)
