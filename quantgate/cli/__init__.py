"""Parses and runs the `quantgate` command. It imports little until it has work to do, so that --help is quick."""

import argparse
import os
import re
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from quantgate import __version__
from quantgate.core.errors import BAD_INPUT, DONE, FAILED, REJECTED, BadInput, RunFailed, quoted
from quantgate.core.text import printable, write_out

EXIT_CODES = "Exit codes: 0 accepted or done, 1 rejected, refused or regressed, 2 bad input, 3 the run itself failed."
SWEEPABLE = ("quantize", "validate", "repair")
RESUMABLE = (*SWEEPABLE, "push")


class _CommandParser(argparse.ArgumentParser):
    def format_help(self) -> str:
        from quantgate.cli.keys import key_list

        return super().format_help() + key_list(self.prog.split()[-1])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="quantgate",
        description="Quantize a language model, and hand it over only after it has survived fp16, bf16 "
        "and tensor parallelism.",
        epilog=EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=f"quantgate {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", parser_class=_CommandParser)
    recipes = ", ".join(sorted(path.stem for path in (Path(__file__).parents[1] / "recipes").glob("*.yaml")))
    for name, summary, target, meaning, examples in (
        (
            "quantize",
            "calibrate, quantize and validate a model",
            "MODEL|RECIPE",
            f"a Hub id, its URL or a folder, of a model or a LoRA adapter; or a YAML recipe; or one of: {recipes}",
            "scheme=W4A16 group_size=64 calibration.data=chats.jsonl validate.dtypes=[bf16]",
        ),
        (
            "validate",
            "judge a checkpoint made by any tool",
            "CHECKPOINT",
            "a folder or a Hub id",
            "validate.quick=true validate.source=org/name validate.tp=[1,4] validate.prompts=prompts.txt",
        ),
        (
            "repair",
            "rescale or pad a checkpoint until it passes, without quantizing again",
            "CHECKPOINT",
            "a folder or a Hub id",
            "output=outputs/fixed repair.headroom=8 repair.pad=true validate.tp=[1,2,4]",
        ),
        (
            "compare",
            "rank checkpoints by how near they are to their source",
            "CHECKPOINT",
            "two or more checkpoints, run folders or Hub ids",
            "source=org/name text=held-out.txt tokens=16384",
        ),
        (
            "plan",
            "show what quantizing needs and makes, without running it",
            "MODEL|RECIPE",
            "as for quantize",
            "group_size=64",
        ),
        (
            "push",
            "send accepted weights to the Hugging Face Hub",
            "FOLDER",
            "the output of quantize, validate or repair",
            "repo=org/name private=false branch=staging pull_request=true dry_run=true",
        ),
        (
            "nightly",
            "rebuild and revalidate a suite, and compare it with the last good night",
            "SUITE",
            "a YAML file, or: default",
            "tolerance.kl=0.3 rebaseline=true hydra/launcher=submitit_slurm",
        ),
    ):
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=EXIT_CODES
        )
        command.add_argument("target", metavar=target, help=meaning, nargs="+" if name == "compare" else None)
        command.add_argument("overrides", metavar="key=value", nargs="*", default=[], help=f"such as {examples}")
        if name in SWEEPABLE:
            command.add_argument("-m", "--multirun", action="store_true", help="run each combination of key=a,b values")
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """argparse leaves over the overrides that follow an option."""
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if unknown := [word for word in rest if word.startswith("-")]:
        parser.error(f"there is no option {printable(unknown[0])}")
    arguments.overrides = [*arguments.overrides, *rest]
    return arguments


def _run(arguments: argparse.Namespace) -> int:
    from quantgate import api
    from quantgate.cli import output

    command, target, overrides = arguments.command, arguments.target, arguments.overrides
    if getattr(arguments, "multirun", False):
        from quantgate.commands.sweep import compare_sweep, run_sweep
        from quantgate.core.progress import Progress

        output.print_sweep(ran := run_sweep(command, target, overrides, progress := Progress(visible=True)))
        if comparison := compare_sweep(ran, overrides, progress):
            output.print_comparison(comparison)
        return max(outcome.exit_code for _, outcome in ran)
    if command == "compare":
        # A sweep names its folders by their keys.
        keys = [word for word in (*target, *overrides) if re.match(r"[\w.]+=", word) and not Path(word).is_dir()]
        output.print_comparison(
            api.compare([word for word in (*target, *overrides) if word not in keys], keys, progress=True)
        )
        return DONE
    options = {"torchrun": True} if command == "quantize" else {}
    result = getattr(api, command)(target, overrides, progress=True, **options)
    if isinstance(result, api.Plan):
        output.print_plan(result)
        return BAD_INPUT if result.shortages else DONE
    if isinstance(result, api.Push):
        output.print_push(result)
        return REJECTED if result.refusal else DONE
    if isinstance(result, api.Night):
        output.print_night(result)
        return max(record.exit_code for record in result.records)
    if not result.report.files and result.verdict == "unvalidated":  # A rank that only helped.
        return DONE
    output.print_verdict(result)
    return REJECTED if result.verdict == "rejected" or (result.push and result.push.refusal) else DONE


def _how_to_resume(arguments: argparse.Namespace) -> str:
    if arguments.command not in RESUMABLE:
        return ""
    starts_anew = any(re.fullmatch(r"(?i)\+*resume=(false|no|off|0)", word) for word in arguments.overrides)
    return f" The same command{', without resume=false,' * starts_anew} resumes from the work that is finished."


def _fail(message: str, code: int) -> int:
    write_out(sys.stderr, printable(f"quantgate: {message}") + "\n")
    return code


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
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
        return _fail(f"interrupted.{_how_to_resume(arguments)}", FAILED)
    except BaseException:  # Left alone, Python exits with 1, which would read as a rejection.
        return _fail(f"the run failed.{quoted(traceback.format_exc())}", FAILED)
    finally:
        signal.signal(signal.SIGTERM, previous)
