"""The `nativeops` command."""

import argparse
import itertools
import signal
import sys
from collections import Counter
from collections.abc import Sequence

from nativeops._core.library import VERSION, header_path, library_path
from nativeops._debug.info import build_info, gpu_count
from nativeops._debug.replay import DEFAULT_TOLERANCE, replay_each
from nativeops._debug.selftest import TOLERANCE, selftest


def _say(line: str) -> None:
    """Prints at once. A recording's text may hold anything, so control characters are escaped."""
    print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line).rstrip(), flush=True)


def _info(_: argparse.Namespace) -> int:
    print(build_info())
    return 0


def _flags(_: argparse.Namespace) -> int:
    library = library_path()
    print(f"-I{header_path().parents[1]} {library} -Wl,-rpath,{library.parent}")
    return 0


def _selftest(args: argparse.Namespace) -> int:
    failures = 0
    for backend, group in itertools.groupby(selftest(), key=lambda check: check.backend):
        checks = list(group)
        for check in checks:
            if args.verbose or not check.ok:
                verdict = "ok" if check.ok else "FAILED"
                _say(f"{backend:<11} {check.case:<32} {verdict}: {check.error:.1e} {check.message}")
        passed = sum(check.ok for check in checks)
        failures += len(checks) - passed
        worst = max(check.error for check in checks)
        _say(f"{backend:<11} {passed} of {len(checks)} checks passed, largest error {worst:.1e}")
    count, reason = gpu_count()
    if not count:
        _say(f"{'cuda':<11} not tested: {reason}")
    _say(f"selftest {'FAILED' if failures else 'passed'} (tolerance {TOLERANCE:.0e})")
    return 1 if failures else 0


def _replay(args: argparse.Namespace) -> int:
    calls = replay_each(args.folder, args.backend, args.threads, args.checked, args.tolerance)
    row = "{:<12} {:<18} {:>10} {:>10}  {:<12} {}".format
    _say(row("call", "operation", "difference", "time", "outcome", "caller"))
    outcomes: Counter[str] = Counter()
    ok = True
    for call in calls:
        gap = "-" if call.difference is None else f"{call.difference:.2g}"
        time = "-" if call.seconds is None else f"{call.seconds * 1e3:.3f} ms"
        _say(row(call.name, call.operation or "-", gap, time, call.outcome, call.caller))
        if call.message:
            _say(f"    {call.message}")
        outcomes[call.outcome] += 1
        ok &= call.ok
    _say(", ".join(f"{outcome}: {count}" for outcome, count in outcomes.items()))
    return 0 if ok else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("nativeops", description="Inspect and test libnativeops.")
    parser.add_argument("--version", action="version", version=f"nativeops {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, text: str, function: object) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text.capitalize() + ".")
        added.set_defaults(function=function)
        return added

    command("info", "show the version, vector path, matrix library, threads and devices", _info)
    command("flags", "print what a compiler needs to use this library", _flags)
    test = command("selftest", "check every operation on every backend here", _selftest)
    test.add_argument("-v", "--verbose", action="store_true", help="list every check")
    again = command("replay", "run recorded calls again, and compare the results", _replay)
    again.add_argument("folder", help="a recording, or one call in it")
    again.add_argument("--backend", default="cpu", help="cpu (the default), cuda or cuda:N")
    again.add_argument("--threads", type=int, help="default: as recorded")
    again.add_argument("--checked", action="store_true", help="stop each call at its first NaN")
    again.add_argument(
        "--tolerance",
        type=float,
        default=DEFAULT_TOLERANCE,
        help="the largest difference that agrees (default: %(default)s)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Gives 0 for success, 1 where a check or a replay disagrees, and 2 where it cannot start."""
    args = _parser().parse_args(argv)
    try:
        return int(args.function(args))
    except BrokenPipeError:  # as in `nativeops replay FOLDER | head`
        sys.stdout = None  # or Python complains again when it flushes at exit
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (OSError, ValueError, RuntimeError) as error:
        print(f"nativeops: {error}", file=sys.stderr)
        return 2
