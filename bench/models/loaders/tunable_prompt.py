"""A zero-shot model's last layer as a differentiable function of its prompt's first tokens."""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.machine import devices
from bench.models.copies import shallow_copy
from bench.models.loaders.text_tower import load_image_text_model, load_pretrained
from bench.models.loaders.zero_shot import ZeroShot

_TOKEN_TABLE = "text_model.embeddings.token_embedding"


class TunablePrompt(nn.Module):
    """From the embeddings of the first `count` tokens of a zero-shot `model`'s prompt to its last layer's weights.

    It implements `defenses.base.Prompt`.
    """

    context: Tensor
    text_side: Any

    unhashed = ("_modules", "_buffers")
    """The zero-shot model's own hash covers its text side."""

    def __init__(self, model: ZeroShot, count: int) -> None:
        """Loads the text side, and tokenizes the model's first prompt for each class."""
        super().__init__()
        tokens = model.text.tokenize([model.prompts[0].replace("{}", name) for name in model.names])
        self.ids = nn.Buffer(tokens["input_ids"])
        self.mask = nn.Buffer(tokens["attention_mask"]) if "attention_mask" in tokens else None
        # Its own layer objects, as each call hooks one.
        self.text_side = shallow_copy(_text_side(model.text.name))
        self.scale = model.scale
        tokenizer = load_pretrained(model.text.name, "AutoTokenizer")
        first_word = tokenizer(model.prompts[0].lower(), add_special_tokens=False)["input_ids"][0]
        start = 0 if self.ids[0, 0] == first_word else 1  # CLIP has a start token, and SigLIP has none
        self._tuned = slice(start, start + count)
        table: Any = self.text_side.get_submodule(_TOKEN_TABLE)
        self.context = nn.Buffer(table.weight[self.ids[0, self._tuned].to(table.weight.device)].clone())

    def forward(self, context: Tensor) -> Tensor:
        """The weights, of shape (classes, width), with `context` in place of those tokens' embeddings."""

        def replace_tokens(layer: nn.Module, inputs: Any, embedded: Tensor) -> Tensor:
            """The embedded prompts, with the context in each."""
            before = embedded[:, : self._tuned.start]
            after = embedded[:, self._tuned.stop :]
            return torch.cat([before, context.expand(len(embedded), -1, -1), after], 1)

        with self.text_side.get_submodule(_TOKEN_TABLE).register_forward_hook(replace_tokens):
            output = self.text_side.get_text_features(input_ids=self.ids, attention_mask=self.mask)
        return self.scale * F.normalize(getattr(output, "pooler_output", output))


@lru_cache(maxsize=1)
def _text_side(name: str) -> nn.Module:
    """The image-text model `name` without its image side. Every copy of a defence shares its weights."""
    with devices.seeded(0):
        model: nn.Module = load_image_text_model(name)
    del model.vision_model
    return model
