"""The other peers of `speed.py`: a bare `channels_last` PyTorch loop, and transformers' Trainer and `generate`."""

import itertools
import sys
import tempfile
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from turns import Turns
from workloads import NEW_TOKENS, workload


def network(work):
    if work.model == "own_cnn":
        return nn.Sequential(
            *(nn.Conv2d(3, 24, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(24, 50, 3, padding=1), nn.BatchNorm2d(50), nn.GELU(), nn.AvgPool2d(2)),
            *(nn.Conv2d(50, 100, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(100, 10)),
        )
    from flax import nnx

    from jcomposer.interop.twins import build_twin
    from jcomposer.models import MODELS

    # The form that exports have, which is made of PyTorch's own layers.
    shapes = nnx.eval_shape(lambda: MODELS.built_in(work.model)(num_classes=10, in_channels=3, rngs=nnx.Rngs(0)))
    net = build_twin(shapes).to_empty(device="cpu")
    for layer in net.modules():
        getattr(layer, "reset_parameters", lambda: None)()
    return net


def bare_loop(work, turns):
    net = network(work).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4, fused=True)
    forward = torch.compile(net) if "--compile" in sys.argv else net
    images, labels = map(torch.from_numpy, work.data())
    batches = zip(images.movedim(-1, 1).split(work.batch_size), labels.long().split(work.batch_size), strict=True)
    for x, y in itertools.cycle(batches):
        trains = turns.mode != "eval"
        if net.training != trains:
            net.train(trains)
        with torch.set_grad_enabled(trains), torch.autocast("cpu", enabled=work.bf16):
            loss = F.cross_entropy(forward(x), y)
        if trains:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        turns.after_step()


def fine_tune(work, turns):
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(work.pretrained)
    if work.model == "bert":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(work.pretrained)
        rows = [{**tokenizer(sentence), "label": index % 2} for index, sentence in enumerate(work.sentences(16))]
        collator = transformers.DataCollatorWithPadding(tokenizer)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(work.pretrained, dtype=torch.float32)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "v_proj"]))
        rows, collator = [], transformers.DataCollatorForSeq2Seq(tokenizer)
        for chat in work.chats():
            prompt = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])
            ids = tokenizer.apply_chat_template(chat)["input_ids"]
            rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})

    class TakeTurns(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            turns.after_step()

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        options = {"max_steps": 10**6, "learning_rate": 1e-4, "max_grad_norm": 0, "optim": "adamw_torch_fused"}
        options |= {"per_device_train_batch_size": work.batch_size, "bf16": work.bf16, "use_cpu": True}
        arguments = transformers.TrainingArguments(folder, **quiet, **options)
        transformers.Trainer(model, arguments, collator, rows, callbacks=[TakeTurns()]).train()


def generate(work, turns):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(work.pretrained, dtype=torch.float32)
    ids = torch.from_numpy(work.data()[: work.batch_size]).long()
    while True:
        lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
        turns.after_step()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    work = workload(sys.argv[1])
    {"bert": fine_tune, "lora": fine_tune, "generate": generate}.get(work.model, bare_loop)(work, Turns(work))
