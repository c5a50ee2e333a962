"""The command line: `python -m octavo doctor [--json]` and `python -m octavo ops [NAME]`."""

import argparse
import json
import sys

from octavo import _doctor, _schema


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m octavo", description="Octavo's tools.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "describe the installation and test it; exits with 1 if something needs mending"
    doctor = commands.add_parser("doctor", help=summary, description=summary)
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    summary = "list the C API's ops and kinds of block, or the inputs, options and outputs of one"
    ops = commands.add_parser("ops", help=summary, description=summary)
    ops.add_argument("name", nargs="?", choices=sorted({op.name for op in _schema.ops()}), metavar="NAME")
    arguments = parser.parse_args()
    if arguments.command == "ops":
        print(_schema.render_list() if arguments.name is None else _schema.render(arguments.name))
        return 0
    report = _doctor.examine()
    print(json.dumps(report, indent=2) if arguments.json else _doctor.render(report))
    return 1 if report["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
