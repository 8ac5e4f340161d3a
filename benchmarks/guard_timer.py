"""Print the mean seconds of a call on 32 latents of 4 × 64 × 64, with whichever rst_nb is found."""

import json
from time import process_time

import torch

from rst_nb.guard import InformationGuard

SHAPE, SOURCES, CALLS = (32, 4, 64, 64), 8, 64


def seconds(target: float) -> float:
    """A call's time once the window is full, on a latent that holds half of `target`."""
    guard, width = InformationGuard(target), torch.Size(SHAPE[1:]).numel()
    mixing = torch.randn(SOURCES, width) * (torch.tensor(target / SOURCES).expm1() / width).sqrt()
    logvar, kl_loss, timed = torch.zeros(SHAPE), torch.tensor(1.0), list[float]()
    while len(timed) < CALLS:
        mu = (torch.randn(SHAPE[0], SOURCES) @ mixing).view(SHAPE)
        full, started = guard.recent.rows >= guard.recent.size, process_time()
        guard(kl_loss, mu, logvar)
        if full:
            timed.append(process_time() - started)
    return sum(timed) / CALLS


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(json.dumps({f"target {target}": seconds(target) for target in (2, 7)}))
