"""The ``hcbm`` command."""

import io
import sys
import warnings
from collections.abc import Sequence

from hcbm.cli.parser import make_parser

RESUMABLE = dict.fromkeys(
    ("book", "sweep", "tune", "cross-validate", "attack", "audit", "record"),
    " Finished runs are stored, and the same command goes on from them.",
) | {"download": " The same command goes on from what has arrived."}


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' names may not fit its encoding
    try:
        from hcbm.cli import commands  # after parsing, so that --help does not wait for PyTorch

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            getattr(commands, args.command.replace("-", "_"))(args)
    except KeyboardInterrupt:
        _tell("interrupted." + RESUMABLE.get(args.command, ""))
        return 130
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        if args.traceback:
            raise
        unnamed = isinstance(error, OSError) and error.strerror and not error.filename
        _tell(f"error: {getattr(error, 'strerror', error) if unnamed else error}")
        return 1
    return 0


def _tell(message: str) -> None:
    print(f"hcbm: {message}", file=sys.stderr)
