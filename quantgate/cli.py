"""The `quantgate` command. It imports little until it has work to do, so that --help is quick."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from quantgate import __version__
from quantgate.errors import BadInput, RunFailed
from quantgate.text import printable

DONE, REJECTED, BAD_INPUT, FAILED = range(4)
EXIT_CODES = "Exit codes: 0 accepted or done, 1 rejected, 2 bad input, 3 the run itself failed."


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="quantgate",
        description="Quantize a language model, and hand it over only after it has survived fp16, bf16 "
        "and tensor parallelism.",
        epilog=EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=f"quantgate {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    recipes = ", ".join(sorted(path.stem for path in (Path(__file__).parent / "recipes").glob("*.yaml")))
    for name, summary, target, meaning, examples in (
        (
            "quantize",
            "calibrate, quantize and validate a model",
            "RECIPE",
            f"a YAML file, or one of: {recipes}",
            "model=org/name group_size=64 calibration.data=chats.jsonl validate.dtypes=[bf16]",
        ),
        (
            "validate",
            "judge a checkpoint made by any tool",
            "CHECKPOINT",
            "a folder or a Hub id",
            "validate.source=org/name validate.tp=[1,4] validate.prompts=prompts.txt",
        ),
        (
            "repair",
            "rescale or pad a checkpoint until it passes, without quantizing again",
            "CHECKPOINT",
            "a folder or a Hub id",
            "output=outputs/fixed repair.headroom=8 repair.pad=true validate.tp=[1,2,4]",
        ),
    ):
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", epilog=EXIT_CODES)
        command.add_argument("target", metavar=target, help=meaning)
        command.add_argument("overrides", metavar="key=value", nargs="*", default=[], help=f"such as {examples}")
    return parser


def _run(arguments: argparse.Namespace) -> int:
    from quantgate import api
    from quantgate.verdict import print_verdict

    result = getattr(api, arguments.command)(arguments.target, arguments.overrides, progress=True)
    print_verdict(result, [arguments.command, arguments.target, *arguments.overrides])
    return REJECTED if result.verdict == "rejected" else DONE


def _fail(message: str, code: int) -> int:
    print(printable(f"quantgate: {message}"), file=sys.stderr)
    return code


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # By default OpenMP's idle threads spin for so long that one busy core slows a run tenfold.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # A scheduler's SIGTERM unwinds as Ctrl-C does, so that ranks and scratch files are cleaned up.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _run(arguments)
    except BadInput as error:
        return _fail(str(error), BAD_INPUT)
    except RunFailed as error:
        return _fail(str(error), FAILED)
    except KeyboardInterrupt:
        return _fail("interrupted.", FAILED)
    except BaseException:  # Left alone, Python exits with 1, which would read as a rejection.
        return _fail(f"the run failed.\n{traceback.format_exc()}", FAILED)
    finally:
        signal.signal(signal.SIGTERM, previous)
