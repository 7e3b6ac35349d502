"""Train seq2seq.mod to reverse padded sequences, and decode new ones through its cache."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import modspec

VOCAB, LONGEST, STEPS = 16, 10, 700
END, START = 0, 1


def problems(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sequences, where they are not padding, and their reversals, which `END` then fills up."""
    lengths, places = torch.randint(1, LONGEST + 1, (count, 1)), torch.arange(LONGEST)
    keep = places < lengths
    source = torch.randint(START + 1, VOCAB, (count, LONGEST)).where(keep, END)
    return source, keep, source.gather(1, (lengths - 1 - places).clamp(min=0)).where(keep, END)


@torch.no_grad()
def decoded(model: torch.nn.Module, source: Tensor, keep: Tensor) -> Tensor:
    cache, tokens = model.new_cache(), [torch.full((len(source), 1), START)]
    for _ in range(LONGEST):
        tokens.append(model(source, keep, tokens[-1], cache).argmax(-1))
    return torch.cat(tokens[1:], 1)


def main() -> None:
    package = modspec.load(Path(__file__).with_name("seq2seq.mod"), vocab=VOCAB, longest=LONGEST)
    torch.manual_seed(0)
    model = package.Seq2Seq()

    def batch_loss() -> Tensor:
        source, keep, answer = problems(32)
        given = F.pad(answer[:, :-1], (1, 0), value=START)
        return F.cross_entropy(model(source, keep, given).flatten(0, 1), answer.flatten())

    modspec.minimize(package.Seq2SeqOptimizer(model), batch_loss, STEPS)
    source, keep, answer = problems(1000)
    guess = decoded(model.eval(), source, keep)
    print(f"{source[0].tolist()} -> {guess[0].tolist()}")
    print(f"reversed exactly: {(guess == answer).all(1).float().mean():.1%}")


if __name__ == "__main__":
    main()
