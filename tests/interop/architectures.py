"""Small PyTorch models with random weights. Each entry gives a module, and its inputs as a tuple or a dict."""

import torch
import transformers
from torch import nn

ROWS, LENGTH, WORDS = 4, 12, 50


def noise(*shape):
    return (torch.randn(ROWS, *shape),)


def tokens(*names):
    mask = (torch.arange(LENGTH) < torch.tensor([[12], [7], [9], [12]])).long()
    return {name: torch.randint(3, WORDS, (ROWS, LENGTH)) for name in ("input_ids", *names)} | {"attention_mask": mask}


def hub(kind, head, inputs, **sizes):
    def build():
        config = transformers.AutoConfig.for_model(kind, **sizes)
        return getattr(transformers, f"AutoModelFor{head}").from_config(config), inputs()

    return build


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 8, padding_idx=3)
        self.rnn = kind(8, 16, 2, batch_first=True, dropout=0.2, **options)

    def forward(self, ids):
        return self.rnn(self.embed(ids))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)

    def forward(self, source, target, padding):
        mask = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        return self.body(source, target, tgt_mask=mask, tgt_is_causal=True, src_key_padding_mask=padding)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.PReLU())
        self.up = nn.ConvTranspose2d(8, 8, 3, 2, 1, 1, groups=2)
        self.out = nn.Sequential(nn.InstanceNorm2d(24, affine=True), nn.Dropout2d(0.2), nn.Conv2d(24, 3, 1))

    def forward(self, x):
        skip = self.down(x)
        low = nn.functional.avg_pool2d(skip, 2)
        return self.out(
            torch.cat([skip, self.up(low), nn.functional.interpolate(low, scale_factor=2, mode="bilinear")], 1)
        )


def ids():
    return (tokens()["input_ids"],)


def pixels(size=32):
    return lambda: {"pixel_values": noise(3, size, size)[0]}


def pairs():
    return tokens("labels")


WIDE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = WIDE | {"vocab_size": WORDS, "pad_token_id": 0}
GROUPED = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
BOTH = {
    "d_model": 16,
    "vocab_size": WORDS,
    "pad_token_id": 0,
    "decoder_start_token_id": 1,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
BOTH_SIDES = BOTH | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}

ARCHITECTURES = {
    "cnn": lambda: (
        nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, ceil_mode=True),
            nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8),
            nn.Hardswish(),
            nn.AdaptiveAvgPool2d(3),
            nn.Flatten(),
            nn.Dropout(0.2),
            nn.Linear(72, 5),
            nn.BatchNorm1d(5),
        ),
        noise(3, 18, 18),
    ),
    "cnn_1d": lambda: (
        nn.Sequential(
            nn.Conv1d(2, 8, 4, padding="same"),
            nn.ELU(),
            nn.AvgPool1d(3, 2, 1, True, False),
            nn.MaxPool1d(2),
            nn.AdaptiveMaxPool1d(2),
        ),
        noise(2, 30),
    ),
    "cnn_3d": lambda: (
        nn.Sequential(
            nn.Conv3d(1, 4, 3), nn.BatchNorm3d(4), nn.LeakyReLU(), nn.MaxPool3d(2), nn.ConvTranspose3d(4, 2, 2, 2)
        ),
        noise(1, 8, 8, 8),
    ),
    "unet": lambda: (UNet(), noise(3, 8, 8)),
    "lstm": lambda: (Recurrent(nn.LSTM, bidirectional=True, proj_size=4), ids()),
    "gru": lambda: (Recurrent(nn.GRU), ids()),
    "rnn": lambda: (Recurrent(nn.RNN, bias=False), ids()),
    "transformer": lambda: (Translator(), (*noise(LENGTH, 16), *noise(5, 16), tokens()["attention_mask"] == 0)),
    "bert": hub("bert", "MaskedLM", tokens, **TEXT),
    "distilbert": hub(
        "distilbert", "SequenceClassification", tokens, dim=16, n_layers=2, n_heads=2, hidden_dim=32, vocab_size=WORDS
    ),
    "roberta": hub("roberta", "TokenClassification", tokens, **TEXT),
    "albert": hub("albert", "SequenceClassification", tokens, embedding_size=8, **TEXT),
    "deberta": hub(
        "deberta-v2",
        "SequenceClassification",
        tokens,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        pooler_hidden_size=16,
        **TEXT,
    ),
    "gpt2": hub("gpt2", "CausalLM", tokens, **TEXT),
    "gpt_neox": hub("gpt_neox", "CausalLM", tokens, **TEXT),
    "gemma": hub("gemma2", "CausalLM", tokens, sliding_window=4, **GROUPED),
    "llama": hub("llama", "SequenceClassification", tokens, **GROUPED),
    "mixtral": hub("mixtral", "CausalLM", tokens, num_local_experts=4, **GROUPED),
    "t5": hub("t5", "Seq2SeqLM", pairs, d_kv=8, d_ff=32, num_layers=2, num_heads=2, **BOTH),
    "bart": hub("bart", "Seq2SeqLM", pairs, **BOTH_SIDES),
    "whisper": hub(
        "whisper",
        "SpeechSeq2Seq",
        lambda: {"input_features": noise(8, 20)[0], "labels": ids()[0]},
        num_mel_bins=8,
        max_source_positions=10,
        **BOTH_SIDES,
    ),
    "ast": hub(
        "audio-spectrogram-transformer",
        "AudioClassification",
        lambda: {"input_values": noise(36, 26)[0]},
        max_length=36,
        num_mel_bins=26,
        **WIDE,
    ),
    "vit": hub("vit", "ImageClassification", pixels(), image_size=32, patch_size=8, **WIDE),
    "swin": hub(
        "swin",
        "ImageClassification",
        pixels(),
        image_size=32,
        embed_dim=8,
        depths=[2, 2],
        num_heads=[1, 2],
        window_size=4,
    ),
    "convnext": hub(
        "convnext",
        "ImageClassification",
        pixels(),
        num_stages=2,
        hidden_sizes=[8, 16],
        depths=[1, 1],
        drop_path_rate=0.2,
    ),
    "resnet": hub("resnet", "ImageClassification", pixels(), embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
    "mobilenet": hub("mobilenet_v2", "ImageClassification", pixels(64), depth_multiplier=0.25),
    "videomae": hub(
        "videomae",
        "VideoClassification",
        lambda: {"pixel_values": noise(4, 3, 16, 16)[0]},
        image_size=16,
        patch_size=8,
        num_frames=4,
        **WIDE,
    ),
}
