"""The command line: `python -m octavo doctor [--json]`."""

import argparse
import json
import sys

from octavo import _doctor


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m octavo", description="Octavo's tools.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "describe the installation and test it; exits with 1 if something needs mending"
    doctor = commands.add_parser("doctor", help=summary, description=summary)
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    arguments = parser.parse_args()
    report = _doctor.examine()
    print(json.dumps(report, indent=2) if arguments.json else _doctor.render(report))
    return 1 if report["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
