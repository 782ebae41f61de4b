"""`complete` and the `generate` callback."""

import json

import jax
import pytest
import tokenizers

import jcomposer
from jcomposer import JComposerError, interop
from jcomposer.callbacks import Generate
from jcomposer.data.language.tokenizer import load_tokenizer
from jcomposer.prompting import complete
from jcomposer.prompting.completion import Completions, Decoding
from jcomposer.prompting.encoding import Encoder, Limits
from tests.prompting.tasks import on_bytes, phrases, pretrained
from tests.support import StopAt

PROMPTS = phrases(5, 3, most=12)


@pytest.fixture(scope="module")
def model(tiny_gpt2):
    return interop.from_pretrained(tiny_gpt2)


@pytest.mark.long
def test_greedy_completions_are_those_of_transformers(model, tiny_gpt2, reference):
    expected = [reference.generate(prompt, 6) for prompt in PROMPTS]
    assert complete(model, PROMPTS, tiny_gpt2, max_new_tokens=6, batch_size=3) == expected

    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS[:3]]
    rendered = reference.tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    replies = complete(model, PROMPTS[:3], tiny_gpt2, max_new_tokens=6, chat=True)
    assert replies == [reference.generate(text, 6) for text in rendered]


def test_draws_follow_the_seed_and_stop_at_an_end(model, tiny_gpt2, reference):
    settings = {"max_new_tokens": 20, "do_sample": True, "temperature": 3.0, "eos_token_id": reference.ids(" cat")}
    first, second = (complete(model, ["red"] * 8, tiny_gpt2, seed=seed, **settings) for seed in (0, 1))
    assert len({*first, *second}) > 12
    assert " cat" not in "".join(first + second)


def test_the_tokenizer_is_the_model_s_own(model, reference):
    assert complete(model, ["red"], max_new_tokens=2) == [reference.generate("red", 2)]
    with pytest.raises(JComposerError, match="tokenizer: is not the one"):
        complete(model, ["red"], "bytes")
    with pytest.raises(JComposerError, match=r"model: .* Pass jcomposer\.load_model"):
        complete("runs/chat", ["red"], "bytes")


def test_a_tokenizer_that_supplies_spaces_and_an_opening_token(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "▁a": 1, "▁b": 2, "▁": 3}, "<s>"))
    backend.add_special_tokens(["<s>"])
    backend.normalizer = tokenizers.normalizers.Prepend(" ")
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.save(str(tmp_path / "tokenizer.json"))
    encoder = Encoder(load_tokenizer(tmp_path / "tokenizer.json"), Limits(4, 4))
    assert encoder.continuations(["b"])[0].tolist() == [2]
    with pytest.warns(jcomposer.JComposerWarning, match="lose their beginning"):
        assert encoder.prompts(["a a a b"], [1])[0].tolist() == [0, 1, 2]
    assert Completions(encoder, ["a"], Decoding(2)).texts(jax.numpy.array([[2, 1]])) == [" b a"]


@pytest.mark.slow
def test_the_callback_logs_at_its_intervals_and_at_the_end_across_a_resume(tiny_gpt2):
    generate = {"generate": {"prompts": PROMPTS, "interval": "2ba", "batch_size": 2, "max_new_tokens": 6}}
    config = pretrained(tiny_gpt2, max_duration="5ba", save_interval="1ep", run_name="run")
    jcomposer.train(config, callbacks=[StopAt(1)])
    with jax.transfer_guard("disallow"):
        result = jcomposer.train(config, callbacks=[generate])
    tables = result.run_dir / "tables" / "generations"
    assert sorted(path.stem for path in tables.iterdir()) == ["2", "4", "5"]
    rows = [json.loads(line) for line in (tables / "5.jsonl").read_text().splitlines()]
    texts = complete(result.model, PROMPTS, tiny_gpt2, max_new_tokens=6)
    assert rows == [{"prompt": prompt, "generation": text} for prompt, text in zip(PROMPTS, texts, strict=True)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_k": 5}, "top_k: has no effect on greedy decoding"),
        ({"temperature": 0.7, "do_sample": False}, "temperature: has no effect"),
        ({"max_length": 5}, "max_length: is not a known key"),
    ],
)
def test_no_setting_is_ignored(settings, message):
    with pytest.raises(JComposerError, match=message):
        Generate(PROMPTS, "1ep", **settings)


def test_a_prompt_that_cannot_run_fails_before_the_training(tiny_gpt2):
    with pytest.raises(JComposerError, match=r"gave the id \d+, but the model has 256 tokens"):
        jcomposer.Trainer(on_bytes(callbacks=[Generate(PROMPTS, "1ep", tokenizer=tiny_gpt2, max_new_tokens=4)]))
