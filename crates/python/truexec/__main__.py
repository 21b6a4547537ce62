"""The `truexec` command."""

import signal
import sys

from truexec import _native


def main() -> int:
    # Python would hold a Ctrl-C back until the command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(sys.argv)


if __name__ == "__main__":
    sys.argv[0] = "truexec"
    sys.exit(main())
