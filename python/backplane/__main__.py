"""The command `backplane`, which takes the place of this process."""

import os
import signal
import sys

from backplane import _library


def main() -> None:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvp(_library.command(), [_library.command(), *sys.argv[1:]])


if __name__ == "__main__":
    main()
