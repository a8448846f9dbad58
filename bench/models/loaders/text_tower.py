"""An image-text model's text side. It is loaded only for prompts that aren't in the cache, and freed at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from attacks.faults import one_line
from bench.config.hashing.keys import key_of
from bench.errors import InputError
from bench.machine import bars, devices, files_read
from bench.machine.files import cache_folder, write_atomically
from bench.models.loaders.hubs import IMAGE_TEXT_FAMILIES, hub_cure, import_transformers

BATCH = 32


def load_pretrained(name: str, part: str = "AutoModel") -> Any:
    """`part` is one of transformers' Auto classes."""
    load = partial(getattr(import_transformers(), part).from_pretrained, name, trust_remote_code=False)
    try:
        if part != "AutoModel":
            return load()
        family = load_pretrained(name, "AutoConfig").model_type
        if family not in IMAGE_TEXT_FAMILIES:
            raise InputError(f"zero-shot: takes CLIP and SigLIP models, and {name} is a {family}. Try hf:{name}.")
        model, report = load(dtype=torch.float32, output_loading_info=True)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"Can't load {name} ({one_line(error)[:120]}).\npip install 'defense-bench[hf]'") from None
    except Exception as error:
        raise InputError(f"Can't load zero-shot:{name} ({one_line(error)[:120]}).\n{hub_cure(name)}") from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} is not a whole image-text model: it has no weights for {missing[0]}.")
    return model.eval().requires_grad_(False)


@dataclass(frozen=True)
class TextTower:
    name: str
    weights: str
    """A hash of the model's files."""

    @classmethod
    def of(cls, name: str) -> "TextTower":
        """After the model has been fetched."""
        folder = Path(import_transformers().utils.cached_file(name, "config.json")).parent
        files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
        return cls(name, key_of([files_read.digest(str(file)) for file in (folder / "config.json", *files)]))

    def embed(self, prompts: Sequence[str]) -> Tensor:
        """Of unit length, on the CPU."""
        config, tokenizer = (load_pretrained(self.name, part) for part in ("AutoConfig", "AutoTokenizer"))
        # SigLIP reads its last position, and so was trained on text that is padded to its full length.
        padding = "max_length" if config.model_type == "siglip" else "longest"
        length = config.text_config.max_position_embeddings
        tokens = tokenizer(list(prompts), padding=padding, truncation=True, max_length=length, return_tensors="pt")
        file = cache_folder() / f"text-{key_of(self.weights, tokens['input_ids'].tolist())}.safetensors"
        try:
            return safetensors.torch.load(file.read_bytes())["embeddings"]
        except (FileNotFoundError, safetensors.SafetensorError):
            embeddings = self._run(tokens)
        write_atomically(file, safetensors.torch.save({"embeddings": embeddings}))
        return embeddings

    @torch.no_grad()
    def _run(self, tokens: Any) -> Tensor:
        with (
            devices.seeded(0),
            devices.arithmetic(devices.cores()),
            bars.showing(f"Embedding prompts with {self.name}"),
        ):
            model = load_pretrained(self.name)
            batches = [
                model.get_text_features(**{name: each[start : start + BATCH] for name, each in tokens.items()})
                for start in bars.track(range(0, len(tokens["input_ids"]), BATCH), "batches of prompts")
            ]
        return torch.nn.functional.normalize(torch.cat([getattr(each, "pooler_output", each) for each in batches]))
