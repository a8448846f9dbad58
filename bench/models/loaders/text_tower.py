"""An image-text model's text side. It is loaded only for prompts that aren't in the cache, and freed at once."""

import string
from collections.abc import Sequence
from dataclasses import dataclass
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
from bench.models.loaders.hubs import IMAGE_TEXT_FAMILIES, hub_download_advice, import_transformers


def load_pretrained(name: str, auto_class: str, **options: Any) -> Any:
    """A part of a zero-shot model, from `transformers.<auto_class>.from_pretrained`. No code of the hub's is run.

    Args:
        name: ORG/NAME on the Hugging Face hub, or a folder.
        auto_class: The name of the class of transformers that loads the part, such as "AutoTokenizer".
        options: Further arguments of `from_pretrained`.
    """
    loader = getattr(import_transformers(), auto_class)
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except ImportError as error:
        raise InputError(f"Can't load {name} ({one_line(error)[:120]}).\npip install 'defense-bench[hf]'") from None
    except Exception as error:
        advice = hub_download_advice(name)
        raise InputError(f"Can't load zero-shot:{name} ({one_line(error)[:120]}).\n{advice}") from None


def load_image_text_model(name: str) -> Any:
    """Both towers of the CLIP or SigLIP model with this name, frozen and in float32. Any other model is refused."""
    family = load_pretrained(name, "AutoConfig").model_type
    if family not in IMAGE_TEXT_FAMILIES:
        raise InputError(f"zero-shot: takes CLIP and SigLIP models, and {name} is a {family}. Try hf:{name}.")
    model, report = load_pretrained(name, "AutoModel", dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"]:
        raise InputError(
            f"{name} is not a whole image-text model: it has no weights for {min(report['missing_keys'])}."
        )
    return model.eval().requires_grad_(False)


@dataclass(frozen=True)
class TextTower:
    """Embeds prompts with the text side of the image-text model `name`. It holds no weights itself."""

    name: str
    weights: str
    """A hash of the model's files, and of any clean-up of its prompts."""
    canonicalizes: bool
    """Whether the model was trained on text without capitals and punctuation, and its tokenizer leaves those in."""

    @classmethod
    def of(cls, name: str) -> "TextTower":
        """The text encoder of a downloaded CLIP-like model, with a hash of its files to key its cached embeddings."""
        folder = Path(import_transformers().utils.cached_file(name, "config.json")).parent
        weight_files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
        digests = [files_read.digest(str(file)) for file in (folder / "config.json", *weight_files)]
        # SigLIP's own tokenizer cleans text up. SigLIP 2 has the same `model_type`, but Gemma's tokenizer.
        is_siglip = load_pretrained(name, "AutoConfig").model_type == "siglip"
        canonicalizes = is_siglip and type(load_pretrained(name, "AutoTokenizer")).__name__ != "SiglipTokenizer"
        return cls(name, key_of([*digests, "canonical text"] if canonicalizes else digests), canonicalizes)

    def embed(self, prompts: Sequence[str]) -> Tensor:
        """A unit-length text embedding of each prompt, on the CPU. It is cached on disk, to save loading the model."""
        tokens = self.tokenize(prompts)
        file = cache_folder() / f"text-{key_of(self.weights, tokens['input_ids'].tolist())}.safetensors"
        try:
            return safetensors.torch.load(file.read_bytes())["embeddings"]
        except (FileNotFoundError, safetensors.SafetensorError):
            embeddings = self._encode(tokens)
        write_atomically(file, safetensors.torch.save({"embeddings": embeddings}))
        return embeddings

    def tokenize(self, prompts: Sequence[str]) -> Any:
        """The text tower's inputs for `prompts`, padded as the model was trained."""
        config = load_pretrained(self.name, "AutoConfig")
        tokenizer = load_pretrained(self.name, "AutoTokenizer")
        # SigLIP reads its last position, and so was trained on text that is padded to its full length.
        padding = "max_length" if config.model_type == "siglip" else "longest"
        length = config.text_config.max_position_embeddings
        if self.canonicalizes:
            prompts = [_canonical(prompt) for prompt in prompts]
            # Its tokenizer's class would pad on the left and mask the padding, unless the model's files say otherwise.
            tokenizer.padding_side = "right"
            tokenizer.model_input_names = ["input_ids"]
        return tokenizer(list(prompts), padding=padding, truncation=True, max_length=length, return_tensors="pt")

    @torch.no_grad()
    def _encode(self, tokens: Any, batch_size: int = 32) -> Tensor:
        """The unit-length embeddings of tokenized prompts that aren't cached. The model is loaded just for this."""
        embeddings = []
        with (
            # The seeded block keeps loading from moving the caller's generators. `arithmetic` allows all CPU cores.
            devices.seeded(0),
            devices.arithmetic(devices.cores()),
            bars.showing(f"Embedding prompts with {self.name}"),
        ):
            model = load_image_text_model(self.name)
            for start in bars.track(range(0, len(tokens["input_ids"]), batch_size), "batches of prompts"):
                batch = {name: values[start : start + batch_size] for name, values in tokens.items()}
                output = model.get_text_features(**batch)
                # transformers gives a tensor or an object that holds it, depending on its version.
                embeddings.append(getattr(output, "pooler_output", output))
        return torch.nn.functional.normalize(torch.cat(embeddings))


def _canonical(prompt: str) -> str:
    """A prompt as SigLIP's authors evaluate it: in lower case, with no punctuation, and with single spaces."""
    words = prompt.lower().replace("_", " ").translate(str.maketrans("", "", string.punctuation)).split()
    return " ".join(words)
