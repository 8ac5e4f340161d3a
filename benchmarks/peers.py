"""The two loops that ours is timed against: plain PyTorch, and pythae.

Both train with Adam in float32, on batches of 128. Each gets a conventional network, and ours.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from rst_nb.training.models.base import Head
from rst_nb.training.models.images import conventional_layers

TARGET = 77.5
LATENT_DIM, MOST_EPOCHS = 128, 30
Network = Callable[[], tuple[nn.Module, nn.Module]]


def conventional_network() -> tuple[nn.Module, nn.Module]:
    """The layers of `ConventionalVAE`, for pixels from 0 to 1."""
    encoder, decoder = conventional_layers((3, 32, 32), LATENT_DIM)
    return encoder, decoder.append(nn.Sigmoid())


class Rescale(nn.Module):
    def __init__(self, factor: float, shift: float = 0) -> None:
        super().__init__()
        self.factor, self.shift = factor, shift

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor + self.shift if self.shift else x * self.factor


def our_network() -> tuple[nn.Module, nn.Module]:
    """The layers of `ConvVAE`, as one writes them for whole images with pixels from 0 to 1."""
    encoder = nn.Sequential(
        Rescale(255 / 64, -120 / 64),
        *(nn.Conv2d(3, 16, 4, 4), nn.SiLU(), nn.Conv2d(16, 32, 2, 2), nn.SiLU()),
        *(nn.Flatten(), Head(512, 2 * LATENT_DIM)),
    )
    decoder = nn.Sequential(
        *(Head(LATENT_DIM, 512), nn.Unflatten(1, (32, 4, 4)), nn.SiLU()),
        *(nn.Conv2d(32, 64, 1), nn.SiLU(), nn.PixelShuffle(2), Rescale(4)),
        *(nn.Conv2d(16, 48, 3, padding=1), nn.PixelShuffle(4), nn.Sigmoid()),
    )
    return encoder, decoder


def loss(encoder: nn.Module, decoder: nn.Module, x: Tensor) -> Tensor:
    """Summed squared error plus KL, for an average row."""
    mean, log_variance = encoder(x).chunk(2, 1)
    z = mean + torch.randn_like(mean) * (log_variance / 2).exp()
    kl = (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2
    return torch.as_tensor(((decoder(z) - x).square().sum() + kl) / len(x))


@dataclass
class Race:
    """Counts the seconds of optimisation, and stops the clock to test once in 100 steps."""

    encoder: nn.Module
    decoder: nn.Module
    test: Tensor
    steps: int = 0
    seconds: float = 0.0
    started: float = field(default_factory=perf_counter)
    reached: float = float("inf")

    def step_reaches_target(self) -> bool:
        self.steps += 1
        if self.steps % 100 == 0:
            self.seconds += perf_counter() - self.started
            with torch.no_grad():
                parts = [loss(self.encoder, self.decoder, x) * len(x) for x in self.test.split(250)]
            self.reached, self.started = float(sum(parts)) / len(self.test), perf_counter()
        return self.reached <= TARGET

    def result(self) -> dict[str, float]:
        if self.reached > TARGET:
            raise RuntimeError(f"Only reached {self.reached:.2f} in {self.steps} steps.")
        return {"seconds": self.seconds, "steps": self.steps, "test_loss": self.reached}


def plain_loop(network: Network, rate: float, train: Tensor, test: Tensor) -> dict[str, float]:
    encoder, decoder = network()
    optimiser = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], rate)
    race = Race(encoder, decoder, test)
    for rows in (r for _ in range(MOST_EPOCHS) for r in torch.randperm(len(train)).split(128)):
        optimiser.zero_grad()
        loss(encoder, decoder, train[rows]).backward()
        optimiser.step()
        if race.step_reaches_target():
            break
    return race.result()


def pythae_loop(network: Network, rate: float, train: Tensor, test: Tensor) -> dict[str, float]:
    """pythae halves the squared error, so a beta of 0.5 gives it the same objective."""
    from pythae.data.datasets import BaseDataset
    from pythae.models import BetaVAE, BetaVAEConfig
    from pythae.models.base.base_utils import ModelOutput
    from pythae.models.nn import BaseDecoder, BaseEncoder
    from pythae.trainers import BaseTrainer, BaseTrainerConfig
    from pythae.trainers.training_callbacks import TrainingCallback

    class Encoder(BaseEncoder):  # type: ignore[misc]
        def forward(self, x: Tensor) -> Any:
            mean, log_variance = self.layers(x).chunk(2, 1)
            return ModelOutput(embedding=mean, log_covariance=log_variance)

    class Decoder(BaseDecoder):  # type: ignore[misc]
        def forward(self, z: Tensor) -> Any:
            return ModelOutput(reconstruction=self.layers(z))

    class Finish(TrainingCallback):  # type: ignore[misc]
        def on_train_step_end(self, *_: Any, **__: Any) -> None:
            if race.step_reaches_target():
                raise StopIteration

    encoder, decoder = Encoder(), Decoder()
    encoder.layers, decoder.layers = network()
    settings = BetaVAEConfig(input_dim=(3, 32, 32), latent_dim=LATENT_DIM, beta=0.5)
    with TemporaryDirectory() as folder:
        trainer = BaseTrainer(
            BetaVAE(settings, encoder, decoder),
            BaseDataset(train, torch.zeros(len(train))),
            training_config=BaseTrainerConfig(
                output_dir=folder,
                num_epochs=MOST_EPOCHS,
                learning_rate=rate,
                per_device_train_batch_size=128,
                no_cuda=True,
            ),
            callbacks=[Finish()],
        )
        race = Race(encoder.layers, decoder.layers, test)
        with suppress(StopIteration):
            trainer.train()
    return race.result()
