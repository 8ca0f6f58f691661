"""The `rlfuse` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence

from rlfuse._doctor import doctor
from rlfuse.data import read_tasks

__all__ = ["main"]

_TRAIN_EXAMPLES = """\
examples:
  rlfuse train
  rlfuse train data.train=tasks.jsonl reward.name=reward.py:compute_score
  rlfuse train config.yaml train.steps=100 run.dir=runs/long

docs/training.md lists every key."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments) or 0)
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ImportError, OSError, ValueError) as error:
        print(f"rlfuse: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("rlfuse: interrupted", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rlfuse", description="Reinforcement learning for language models, on fused kernels."
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    train = commands.add_parser(
        "train",
        help="train a model with GRPO or ADPO",
        usage="rlfuse train [CONFIG.yaml] [key=value ...]",
        description="Train a model. With no arguments, a small model learns arithmetic.",
        epilog=_TRAIN_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    train.add_argument("words", nargs="*", metavar="key=value", help="overrides the config file")
    train.set_defaults(run=_train)

    data = commands.add_parser(
        "data",
        help="print tasks as the trainer reads them",
        description="Print tasks as the trainer reads them, one JSON object a line.",
    )
    data.add_argument("file", metavar="FILE", help="a JSONL or Parquet file, or 'arithmetic'")
    data.add_argument(
        "words", nargs="*", metavar="key=value", help="data.prompt_key, data.answer_key"
    )
    data.set_defaults(run=_data)

    about = "list the backends, and check each usable one against the reference"
    check = commands.add_parser("doctor", help=about, description=about.capitalize() + ".")
    check.set_defaults(run=lambda _: not doctor())
    return parser


def _train(arguments: argparse.Namespace) -> None:
    from rlfuse.train import fit
    from rlfuse.train._settings import read_settings

    words = list(arguments.words)
    has_file = words and ("=" not in words[0] or os.path.isfile(words[0]))
    fit(read_settings(words.pop(0) if has_file else None, words))


def _data(arguments: argparse.Namespace) -> None:
    columns = {}
    for word in arguments.words:
        key, _, column = word.partition("=")
        if key not in ("data.prompt_key", "data.answer_key") or not column:
            raise ValueError(
                f"expected data.prompt_key=COLUMN or data.answer_key=COLUMN, got {word!r}"
            )
        columns[key.removeprefix("data.")] = column
    for task in read_tasks(arguments.file, **columns):
        print(json.dumps({"prompt": task.prompt, "answer": task.answer}, default=str))
