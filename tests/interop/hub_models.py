"""Small random models of each family, as transformers builds and saves them."""

import jax
import numpy as np
import torch
import transformers
from flax import nnx

from jcomposer.interop import families

VOCABULARY = 67
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
_LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_SWITCHES = {
    "llama": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 50.0, **_LLAMA_3}},
    "mistral": {"sliding_window": 5},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "mixtral": {"num_local_experts": 4},
}


def _small(family):
    sizes = {family.aliases.get(key, key): size for key, size in _SIZES.items()}
    return {key: size for key, size in sizes.items() if key in family.keys}


# A new record in the product's table is tested with no change here.
FAMILIES = {name: (x.architecture, _small(x) | _SWITCHES.get(name, {})) for name, x in families.FAMILIES.items()}
FAMILIES["bert_classification"] = "BertForSequenceClassification", FAMILIES["bert"][1] | {"num_labels": 3}
DECODERS = [family for family in FAMILIES if "bert" not in family]


def saved(family, folder=None, seed=0, **changes):
    """Every weight is large enough to matter, biases and norms too."""
    name, settings = FAMILIES[family]
    kind = getattr(transformers, name)
    torch.manual_seed(seed)
    module = kind(kind.config_class(**settings | {"bos_token_id": 1, "eos_token_id": 2} | changes)).eval()
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.2 * torch.randn_like(weight)
    module.save_pretrained(folder or family)
    return module


def loaded(family, folder):
    module, report = getattr(transformers, FAMILIES[family][0]).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return module


def padded_tokens(rows=4, length=12, vocabulary=VOCABULARY):
    """The second row is padded on the right, and the third on the left."""
    ids = np.random.default_rng(0).integers(3, vocabulary, size=(rows, length))
    mask = np.ones_like(ids)
    mask[1, -4:] = mask[2, :3] = 0
    return {"input_ids": ids, "attention_mask": mask}


def assert_same_logits(model, module, batch, tolerance=1e-4):

    graphdef, state = nnx.split(model)
    ours = np.asarray(jax.jit(lambda state, batch: nnx.merge(graphdef, state)(**batch))(state, batch))
    with torch.no_grad():
        theirs = module(**{name: torch.tensor(x) for name, x in batch.items()})
    theirs, counted = getattr(theirs, "logits", theirs).numpy(), batch["attention_mask"] != 0 if ours.ndim == 3 else ...
    np.testing.assert_allclose(ours[counted], theirs[counted], atol=tolerance, rtol=0)
