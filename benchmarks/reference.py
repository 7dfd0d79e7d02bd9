"""How far a reference model that is blended in bfloat16 falls behind its true average.

The last block of distilgpt2 is fine-tuned on a text, with float32 master weights and a bfloat16
copy. TRL's `sync_ref_model` and our average follow that copy, and so does a float64 average. The
error is the distance to that one, over the distance that it has moved.
"""

import copy
import pydoc_data.topics
from collections.abc import Iterable

import torch
import transformers
from torch import Tensor, nn
from trl.trainer.callbacks import SyncRefModelCallback

import ema
from benchmarks.timing import print_header, print_row

NAME, STEPS, RATE = "distilbert/distilgpt2", 512, 1e-5
SYNCS = [(0.6, 512), (0.1, 16), (0.01, 1), (0.001, 1)]  # alpha, and the steps between two syncs


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


class References:
    def __init__(self, policy: nn.Module, alpha: float, every: int) -> None:
        self.policy, self.alpha, self.every = policy, alpha, every
        self.theirs, self.exact = copy.deepcopy(policy), flat(policy.parameters())
        self.ours = ema.ParameterListEMA(policy, (1 - alpha) ** (1 / every), every=every)

    def update(self, step: int, weights: Tensor) -> None:
        self.ours.update()
        if step % self.every == 0:
            SyncRefModelCallback._sync_target_model(self.policy, self.theirs, self.alpha)
            self.exact.lerp_(weights, self.alpha)

    def figures(self, start: Tensor) -> list[str]:
        ours, moved = flat(self.ours.weights().values()), self.exact - start
        found = flat(self.theirs.parameters()), ours, ours.bfloat16()
        covered = (f"{(each - start) @ moved / (moved @ moved):.1%}" for each in found)
        errors = (f"{(each - self.exact).norm() / moved.norm():.2g}" for each in found)
        return [f"{share}, {error}" for share, error in zip(covered, errors, strict=True)]


def main() -> None:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).requires_grad_(False)
    text = "".join(pydoc_data.topics.topics.values())  # Python's own manual
    tokens = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(NAME).encode(text, verbose=False)
    )
    masters = model.get_submodule("transformer.h.5").bfloat16().float().requires_grad_()
    policy = copy.deepcopy(masters).bfloat16()
    optimizer, start = torch.optim.AdamW(masters.parameters(), RATE), flat(policy.parameters())
    references = [References(policy, *sync) for sync in SYNCS]
    for step, batch in enumerate(tokens[: STEPS * 64].view(STEPS, 1, 64), start=1):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        policy.load_state_dict(masters.state_dict())
        weights = flat(policy.parameters())
        for each in references:
            each.update(step, weights)
    print_header("alpha, every", "TRL: share of the move, error", "ours", "ours, cast to bfloat16")
    for each in references:
        print_row(f"{each.alpha}, {each.every}", *each.figures(start))


if __name__ == "__main__":
    main()
