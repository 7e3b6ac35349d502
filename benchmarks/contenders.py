"""The optimizers that are compared, each at learning rate 1 with Nesterov momentum and decay."""

import importlib.util
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

MOMENTUM, DECAY = 0.9, 0.03


def muon_gain(_: nn.Module, weight: Tensor) -> float:
    rows, columns = weight.shape
    return math.sqrt(max(1, rows / columns))


@dataclass(frozen=True)
class Contender:
    name: str
    build: Callable[[nn.Module], Optimizer]
    gain: Callable[[nn.Module, Tensor], float] | None = muon_gain
    """What it multiplies a weight's polar factor by; None if it does not compute one."""


class PlainMuon(Optimizer):
    """Muon as published, five fixed quintic steps on each matrix in turn, but in float32."""

    def __init__(
        self, params: Iterable[Tensor], lr: float, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["average"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self) -> None:
        lr, keep, decay = (self.param_groups[0][key] for key in ("lr", "momentum", "weight_decay"))
        for weight, state in self.state.items():
            state["average"].lerp_(weight.grad, 1 - keep)
            direction = torch.lerp(weight.grad, state["average"], keep).flatten(1)
            rows, columns = direction.shape
            update = self._polar(direction.T).T if rows > columns else self._polar(direction)
            length = lr * math.sqrt(max(1, rows / columns))
            weight.mul_(1 - lr * decay).sub_(update.reshape_as(weight), alpha=length)

    @staticmethod
    def _polar(wide: Tensor) -> Tensor:
        a, b, c = 3.4445, -4.775, 2.0315
        wide = wide / (torch.linalg.matrix_norm(wide) + 1e-20)
        for _ in range(5):
            gram = wide @ wide.T
            wide = wide.addmm(gram.addmm(gram, gram, beta=b, alpha=c), wide, beta=a)
        return wide


def baseline(muon: Callable[..., Optimizer] = PlainMuon) -> Contender:
    return Contender("float32 Muon", lambda model: muon(model.parameters(), 1.0, MOMENTUM, DECAY))


def generated(package: ModuleType, name: str = "modspec", **options: object) -> Contender:
    def gain(model: nn.Module, weight: Tensor) -> float:
        plan = next(w for w in model.weight_plan if model.get_parameter(w.key) is weight)
        return plan.scale * plan.radius

    return Contender(
        name, lambda model: package.NetOptimizer(model, 1.0, MOMENTUM, True, DECAY, **options), gain
    )


def torch_muon() -> Contender:
    settings = {"lr": 1.0, "momentum": MOMENTUM, "weight_decay": DECAY}
    return Contender("torch.optim.Muon", lambda m: torch.optim.Muon(m.parameters(), **settings))


def fused_adamw() -> Contender:
    return Contender("fused AdamW", lambda m: torch.optim.AdamW(m.parameters(), fused=True), None)


def installed_peers(device: torch.device) -> list[Contender]:
    settings = {"lr": 1.0, "weight_decay": DECAY, "nesterov": True}

    def heavyball_muon(model: nn.Module) -> Optimizer:
        import heavyball

        if device.type == "cpu":  # Compiling takes minutes, and the products take the time anyway.
            heavyball.utils.compile_mode = None
        # By default it clears the gradients, and every step after the first would do nothing.
        betas = MOMENTUM, 0.99
        return heavyball.Muon(model.parameters(), betas=betas, consume_grad=False, **settings)

    def dion_muon(model: nn.Module) -> Optimizer:
        from dion import Muon

        return Muon(model.parameters(), mu=MOMENTUM, adjust_lr=None, use_triton=True, **settings)

    def gram_muon(model: nn.Module) -> Optimizer:
        from gram_newton_schulz import Muon

        return Muon(list(model.parameters()), momentum=MOMENTUM, adjust_lr=None, **settings)

    peers = {"heavyball": Contender("HeavyBall Muon", heavyball_muon)}
    if device.type == "cuda":
        peers = {
            "dion": Contender("Dion Muon, Triton", dion_muon, lambda *_: 1),
            "gram_newton_schulz": Contender("Gram Newton-Schulz", gram_muon, lambda *_: 1),
        } | peers
    return [peer for module, peer in peers.items() if importlib.util.find_spec(module)]
