"""`A+B`: one defence around another."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from defenses.base import Model, State, Train, UnsuitedError


@dataclass(frozen=True)
class Chain:
    """Several defences, each around the next. The input meets the first part first.

    A part sees only the class logits of a detector inside it. The chain refuses what any of its detectors refuses.

    Args:
        parts: The defences by name, from the outermost to the innermost.
    """

    parts: Mapping[str, Any]

    version: ClassVar = 1

    def fit(self, model: Model, train: Train) -> State:
        """Fits nested defences from the innermost outward, each on the model as the ones inside it defend it.

        Each defence's tensors are returned under its name, as in `rfi.rank`, and `wrap` hands them back to it.
        """
        state = {"shape": torch.tensor(train.image_shape)}  # `wrap` needs it, and gets no `train`
        inner = model
        for name, part in self._innermost_first():
            # An outer defence is fitted on the features that the defended model inside it computes.
            inner_train = train if inner is model else train.seen_by(inner)
            fitted = part.fit(inner, inner_train) or {}  # one with nothing to learn may return None
            state |= {f"{name}.{key}": tensor.detach() for key, tensor in fitted.items()}
            # Builds this defence, to be the model that the next one is fitted on. That one mustn't see a detector's
            # extra output column, "refuse".
            part_state = {key: tensor.to(train.device) for key, tensor in _state_of_part(state, name).items()}
            module = part.wrap(inner, part_state)
            if _is_detector(part):
                module = _ClassesOnly(module)
            inner = model.around(module.to(train.device).eval(), train.image_shape)
        return state

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier: the model inside all of the chain's defences, each around the next."""
        return self._nest(model, state, use_surrogates=False)

    def surrogate(self, model: Model, state: State) -> nn.Module:
        """A stand-in for the nested defences, for attacks' gradients (BPDA).

        Each defence that offers a differentiable `surrogate` is replaced by it, and the others stay.
        """
        return self._nest(model, state, use_surrogates=True)

    def _innermost_first(self) -> list[tuple[str, Any]]:
        """The chain's defences with their names, in the order in which they are built: from the model outward."""
        return list(reversed(list(self.parts.items())))

    def _nest(self, model: Model, state: State, use_surrogates: bool) -> nn.Module:
        """Wraps the model in the chain's defences in turn, or with `use_surrogates` in their stand-ins for BPDA.

        `state` holds their fitted tensors and the image shape. If any is a detector, the result has one more output
        column, which is the largest where an input is refused.
        """
        device = state["shape"].device
        image_shape = tuple(state["shape"].tolist())
        inner = model
        detectors = []
        module: nn.Module
        for name, part in self._innermost_first():
            part_state = _state_of_part(state, name)
            if use_surrogates and hasattr(part, "surrogate"):
                module = part.surrogate(inner, part_state)
            elif _is_detector(part):
                # Hides the detector's "refuse" column from the defences around it. It is put back at the end.
                module = _ClassesOnly(part.wrap(inner, part_state))
            else:
                module = part.wrap(inner, part_state)
            if isinstance(module, _ClassesOnly):
                detectors.append(module)
            # Gives the result the interface of a model, for the next defence to wrap.
            inner = model.around(module.to(device).eval(), image_shape)
        return _WithRefusals(module, detectors) if detectors else module


class _ClassesOnly(nn.Module):
    """A detector without its refusal column, so that the defence around it sees an ordinary classifier."""

    def __init__(self, detector: nn.Module) -> None:
        """Hides a detector's last output column, "refuse", so that a defence around it sees an ordinary classifier.

        While `refusals` is set to a list, each call's refusal scores go there, so that the whole chain can refuse.
        """
        super().__init__()
        self.detector = detector
        self.refusals: list[Tensor] | None = None

    def forward(self, images: Tensor) -> Tensor:
        """A detector's class logits, without its last column, "refuse", which a defence around it wouldn't expect.

        While `refusals` is a list, that column's lead over the classes goes there, for the whole chain to refuse by.
        """
        outputs: Tensor = self.detector(images)
        if self.refusals is not None:
            self.refusals.append(outputs[:, -1] - outputs[:, :-1].amax(1))
        return outputs[:, :-1]


class _WithRefusals(nn.Module):
    """A chain that refuses an input if any detector in it refuses any image that it is handed for that input."""

    def __init__(self, chain: nn.Module, detectors: list[_ClassesOnly]) -> None:
        """Wraps a `chain` of nested defences so that it refuses whatever any of the `detectors` inside it refuses."""
        super().__init__()
        self.chain = chain
        self.detectors = detectors

    def forward(self, images: Tensor) -> Tensor:
        """The logits of nested defences, and a last column that is the largest where any detector among them refuses.

        It exceeds the top logit by as much as in the most suspicious detector.
        """
        # During the call, each detector appends by how much its "refuse" output exceeds its top class logit.
        refusal_leads: list[Tensor] = []
        for detector in self.detectors:
            detector.refusals = refusal_leads
        logits: Tensor = self.chain(images)
        for detector in self.detectors:
            detector.refusals = None  # they hold a graph, which can't be copied
        # A refusal can be matched to its input only if each call of a detector got one image for each input.
        if not refusal_leads or any(len(leads) != len(images) for leads in refusal_leads):
            raise UnsuitedError(
                "the part before its detector doesn't hand it one image for each input. Put the detector first"
            )
        refusal = logits.amax(1) + torch.stack(refusal_leads).amax(0)
        return torch.cat([logits, refusal[:, None]], 1)


def _is_detector(defense: object) -> bool:
    """Whether a defence declares that it may refuse inputs, by an extra column of its output."""
    return bool(getattr(defense, "rejects", False))


def _state_of_part(state: State, name: str) -> State:
    """Picks one defence's fitted tensors out of the `state` of several nested ones, as copies for its own `wrap`.

    They are those whose keys start with `name` and a dot, and they lose that prefix.
    """
    prefix = f"{name}."
    return {key.removeprefix(prefix): tensor.clone() for key, tensor in state.items() if key.startswith(prefix)}
