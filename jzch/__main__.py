"""`python -m jzch` lists and exports saved tables, and checks an installation."""

import argparse
import signal
import sys
from collections.abc import Sequence

from jzch._base import _signals
from jzch._shell import _check, _describe, _export, _sources, _text


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if args.command == "check":
        return _check.check()
    try:
        names = [*args.name, *([args.table] if args.command == "export" else [])]
        with (
            _signals.never_lost(),
            _sources.opened(args.path, args.step, args.version, names) as source,
        ):
            if args.command == "describe":
                _describe.describe(source, args.json)
            else:
                _export.export(source, args.table, args.out, args.id_dtype, args.overwrite)
    except (OSError, ValueError, ImportError, MemoryError, RuntimeError) as error:
        _stop(f"error: {str(error) or type(error).__name__}", 1)
    except KeyboardInterrupt:
        _stop("Interrupted.", 128 + signal.SIGINT)


def _stop(message: str, status: int) -> None:
    print(_text.escaped(message), file=sys.stderr)
    sys.exit(status)


def _parser() -> argparse.ArgumentParser:
    source = argparse.ArgumentParser(add_help=False)
    source.add_argument(
        "path",
        metavar="PATH",
        help="a checkpoint, a CheckpointManager's folder, a frozen file, or a folder of versions",
    )
    which = source.add_mutually_exclusive_group()
    which.add_argument("--step", type=int, help="the manager's step to read (default: the latest)")
    which.add_argument("--version", type=int, help="the version to read (default: the latest)")
    source.add_argument(
        "--name",
        action="append",
        default=[],
        help="a name that a table may have had, where stock Orbax saved only its hash; repeatable",
    )

    parser = argparse.ArgumentParser(prog="python -m jzch", description="Tools for jzch's tables.")
    commands = parser.add_subparsers(required=True, dest="command")

    def command(name: str, text: str, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, parents=parents)

    describe = command("describe", "list the saved tables, without reading their rows", source)
    describe.add_argument("--json", action="store_true", help="print JSON instead of text")

    export = command("export", "write one saved table to a Parquet file", source)
    export.add_argument("table", metavar="TABLE", help="the table's name, as describe lists it")
    export.add_argument("out", metavar="OUT.parquet", help="the file to write")
    export.add_argument(
        "--id-dtype",
        choices=["uint64", "int64"],
        default="uint64",
        help="the type of the ids; int64 has the same bits, with a sign (default: uint64)",
    )
    export.add_argument("--overwrite", action="store_true", help="replace the file if it exists")

    command("check", "print the versions and devices, and compare the backends on a small run")
    return parser


if __name__ == "__main__":
    main()
