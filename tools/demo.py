"""Train a small character-level language model on a UTF-8 text file, saving as it goes.

Press Ctrl-C and run the same command again: training carries on exactly where it stopped.
"""

from __future__ import annotations

import argparse
import hashlib
import sys
import unicodedata
from pathlib import Path

import torch
from torch import nn

from mmweights import Checkpointer, CheckpointError, load_flat, open_flat
from mmweights.errors import NoCheckpointError

CONTEXT, WIDTH, BATCH = 32, 96, 24


class DemoError(Exception):
    """Something that the user can put right, shown without a traceback."""


class CharModel(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(characters, WIDTH)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        # Dropout draws random numbers, so a resume is exact only if the generator is restored.
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(WIDTH, characters)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.2)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden, _ = self.gru(self.embed(tokens))
        logits: torch.Tensor = self.head(self.dropout(hidden))
        return logits


def train(file: Path, run: Path, steps: int, save_every: int) -> None:
    """Train until `steps` are done in all. Ctrl-C saves and exits."""
    text = read_text(file)
    vocab = "".join(sorted(set(text)))
    digest = hashlib.sha256(text.encode()).hexdigest()

    torch.manual_seed(0)
    # The saved size wins, so that a run on another text loads far enough to say which text.
    model = CharModel(saved_characters(run) or len(vocab))
    opt = torch.optim.AdamW(model.parameters(), lr=0.01)
    sched = torch.optim.lr_scheduler.StepLR(opt, step_size=25, gamma=0.95)

    index = {character: i for i, character in enumerate(vocab)}
    passages = torch.tensor([index[character] for character in text]).unfold(0, CONTEXT + 1, 1)
    extra = {"sched": sched, "vocab": vocab, "digest": digest, "file": ascii(str(file))}

    with Checkpointer(model, opt, run, extra=extra, every=save_every) as saver:
        if saver.extra["digest"] != digest:
            raise DemoError(
                f"{run} was trained on a different text ({saver.extra['file']}, as it was "
                f"then).\nPass that text to resume, or --run NEW_DIRECTORY to train on {file}."
            )
        if saver.step:
            print(f"Resumed from {run} at step {saver.step}.")
        if saver.step >= steps:
            print(f"Nothing left to do: pass --steps {saver.step + 500} to train further.")
            return
        print(f"Training on {file.name}: {len(text):,} characters. Ctrl-C stops.", flush=True)
        for step in range(saver.step + 1, steps + 1):
            batch = passages[torch.randint(len(passages), (BATCH,))]
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
            opt.zero_grad()
            loss.backward()
            opt.step()
            sched.step()
            if step % save_every == 0:
                print(f"step {step:5}  loss {loss:.4f}", flush=True)
            try:
                saver.after_step(step)
            except SystemExit:
                print(f"Stopped at step {step}. Run the same command again to resume.")
                raise


@torch.no_grad()
def sample(run: Path, prompt: str, length: int) -> None:
    """Write some text with a new model that knows only what the checkpoint holds."""
    characters = saved_characters(run)
    if not characters:
        raise DemoError(f"{run} holds no checkpoint yet. Run the demo without --sample first.")
    model = CharModel(characters).eval()
    loaded = load_flat(model, path=run)
    vocab = loaded.extra["vocab"]
    if unknown := sorted(set(prompt) - set(vocab)):
        raise DemoError(f"--prompt has characters that are not in the training text: {unknown}")

    generator = torch.Generator().manual_seed(0)
    tokens = [vocab.index(character) for character in prompt or vocab[0]]
    for _ in range(length):
        odds = (model(torch.tensor([tokens[-CONTEXT:]]))[0, -1] / 0.6).softmax(0)
        tokens.append(int(torch.multinomial(odds, 1, generator=generator)))
    written = "".join(vocab[token] for token in tokens).strip()
    # A console or pipe may not be able to show every character of the text.
    encoding = sys.stdout.encoding
    print(f"\nSample from {loaded.path}:\n\n{written.encode(encoding, 'replace').decode(encoding)}")


def saved_characters(run: Path) -> int:
    """Return the vocabulary size of the newest checkpoint, or 0 if there is none."""
    try:
        weights = open_flat(run)
    except NoCheckpointError:
        return 0
    if "embed.weight" not in weights or "gru.weight_hh_l0" not in weights:
        raise DemoError(f"{run} holds some other model. Pass --run NEW_DIRECTORY.")
    return len(weights["embed.weight"])


def read_text(file: Path) -> str:
    """Return the text of a UTF-8 file, or raise DemoError if it is of no use for training."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DemoError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        byte = error.object[error.start]
        raise DemoError(
            f"{file} is not UTF-8: line {line} has the byte {byte:#04x}. Save it as UTF-8 text."
        ) from None
    if "\0" in text:
        raise DemoError(
            f"{file} has zero bytes, as binary data and UTF-16 do. Save it as UTF-8 text."
        )
    text = unicodedata.normalize("NFC", text).strip(" \t\n")
    if not text:
        raise DemoError(f"{file} is empty. Training needs at least {CONTEXT + 1} characters.")
    if len(text) <= CONTEXT:
        raise DemoError(
            f"{file} is too short: it has {len(text)} characters. "
            f"Training needs at least {CONTEXT + 1}."
        )
    return text


def positive(value: str) -> int:
    if int(value) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {value}")
    return int(value)


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/run demo", description=__doc__)
    add = parser.add_argument
    story = Path(__file__).with_name("demo.txt")
    add("text", nargs="?", type=Path, default=story, help="UTF-8 text (default: a short story)")
    add("--run", type=Path, default=Path("demo-run"), help="run directory (default: %(default)s)")
    add("--steps", type=positive, default=600, help="steps in all (default: %(default)s)")
    add("--save-every", type=positive, default=100, metavar="N", help="default: %(default)s")
    add("--sample", action="store_true", help="only sample from --run, or from one checkpoint")
    add("--prompt", default="", help="how the sample begins")
    add("--length", type=positive, default=300, help="characters to sample (default: %(default)s)")
    args = parser.parse_args()

    # A model this small gains nothing from threads, and their number would change the rounding.
    torch.set_num_threads(1)
    try:
        if not args.sample:
            train(args.text, args.run, args.steps, args.save_every)
        sample(args.run, args.prompt, args.length)
    except (DemoError, CheckpointError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
