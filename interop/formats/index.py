"""`*.index.json`, which names the file of each tensor of a sharded set."""

import json

from .spans import refusal

__all__ = ["WEIGHTS", "read_index"]

# What Hugging Face calls a model's weights, best first.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def read_index(content: bytes, name: object) -> dict[str, str]:
    """The file of each tensor, relative to the index."""

    def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
        found = dict(pairs)
        if twice := [key for key, value in pairs if found[key] is not value and found[key] != value]:
            raise refusal(name, f"gives {twice[0][:200]} two values. Download it again.")
        return found

    try:
        index = json.loads(content, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise refusal(name, f"is not valid JSON: {error}. Copy or download it again.") from None
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not (files and isinstance(files, dict) and all(isinstance(file, str) for file in files.values())):
        raise refusal(name, "has no weight_map from tensors to files. Name the weights, their index or their folder.")
    return files
