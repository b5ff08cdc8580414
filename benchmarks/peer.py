"""The peers' side of each job. It imports nothing from trueup, so that it also runs beside TRL 1.12.0.

Usage: peer.py JOB SETTINGS_AS_JSON. The last line printed is the result, as JSON.
"""

import json
import math
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

Result = dict[str, Any]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(kind: Any, folder: str, job: Any, **options: Any) -> Any:
    dtype = torch.bfloat16 if job.precision == "bf16 weights" else torch.float32
    return kind.from_pretrained(folder, dtype=dtype, **options).to(DEVICE)


def records(path: str) -> list[Any]:
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def lora(task: str) -> Any:
    from peft import LoraConfig

    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type=task)


def training(job: Any) -> dict[str, Any]:
    return {
        "output_dir": job.out,
        "use_cpu": DEVICE == "cpu",
        "bf16": job.precision == "bf16 autocast",
        "per_device_train_batch_size": job.micro_batch,
        "gradient_accumulation_steps": job.batch // job.micro_batch,
        "activation_checkpointing": job.checkpointing,
        "learning_rate": job.rate,
        "num_train_epochs": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def train(trainer: Any, job: Any) -> Result:
    started = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - started
    # trueup's stages end with a merged model, so the peers' do too.
    model = getattr(trainer.model, "policy", trainer.model)
    model = model.float().merge_and_unload() if hasattr(model, "merge_and_unload") else model
    model.save_pretrained(job.out)
    trainer.processing_class.save_pretrained(job.out)
    return {"seconds": seconds}


def sft(job: Any) -> Result:
    from trl import SFTConfig, SFTTrainer

    # Tokens and labels come ready, so both sides learn from exactly the same ones.
    rows = records(job.tokens)
    options = training(job)
    if job.packing:
        # A packed row holds several chats. An update gets as many rows as hold a batch of them on average.
        options |= {"packing": True, "per_device_train_batch_size": 1}
        total, longest = (
            sum(len(row["input_ids"]) for row in rows),
            max(len(row["input_ids"]) for row in rows),
        )
        options["max_length"] = max(longest, total * job.micro_batch // len(rows))
        per_update = total / options["max_length"] * job.batch / len(rows)
        options["gradient_accumulation_steps"] = math.ceil(per_update)
    trainer = SFTTrainer(
        load(AutoModelForCausalLM, job.model, job),
        SFTConfig(**{"max_length": 2048} | options),
        train_dataset=Dataset.from_list(rows),
        peft_config=lora("CAUSAL_LM"),
    )
    return train(trainer, job)


def reward(job: Any) -> Result:
    from trl import RewardConfig, RewardTrainer

    tokenizer = AutoTokenizer.from_pretrained(job.model)
    tokenizer.pad_token = tokenizer.unk_token or tokenizer.pad_token
    model = load(AutoModelForSequenceClassification, job.model, job, num_labels=1)
    torch.nn.init.zeros_(model.score.weight)  # as in trueup, which keeps the held-out losses comparable
    model.config.reward_offset = 0.0  # has trueup read the result at the token it was trained on
    trainer = RewardTrainer(
        model,
        RewardConfig(max_length=2048, **training(job)),
        train_dataset=Dataset.from_list(records(job.tokens)),
        processing_class=tokenizer,
        peft_config=lora("SEQ_CLS"),
    )
    return train(trainer, job)


def ppo(job: Any) -> Result:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(job.reward, padding_side="left")
    prompts = Dataset.from_list(records(job.tokens) * job.samples)
    options = training(job)
    options["gradient_checkpointing"] = options.pop("activation_checkpointing")
    config = PPOConfig(
        total_episodes=job.episodes,
        num_ppo_epochs=getattr(job, "epochs", 1),
        response_length=job.new_tokens,
        local_rollout_forward_batch_size=job.batch,
        temperature=1.0,
        num_sample_generations=0,
        **options | getattr(job, "options", {"stop_token": "eos"}),
    )
    trainer = PPOTrainer(
        config,
        tokenizer,
        load(AutoModelForCausalLM, job.model, job),
        None,
        load(AutoModelForSequenceClassification, job.reward, job),
        prompts,
        load(AutoModelForSequenceClassification, job.reward, job),
        eval_dataset=prompts,
        peft_config=lora("CAUSAL_LM"),
    )
    return train(trainer, job)


def pretrain(job: Any) -> Result:
    """The same architecture, initialised as transformers does, on the same windows joined into full rows."""
    config = transformers.AutoConfig.from_pretrained(job.model, initializer_range=0.02)
    torch.manual_seed(job.seed)
    model = AutoModelForCausalLM.from_config(config)
    stream = [token for row in records(job.tokens) for token in row["input_ids"][1:]]
    rows = [stream[start : start + job.length] for start in range(0, len(stream) - job.length, job.length)]
    options = training(job) | {"num_train_epochs": job.epochs, "warmup_steps": 0.05, "adam_beta2": 0.95}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(seed=job.seed, **options),
        train_dataset=Dataset.from_dict({"input_ids": rows, "labels": rows}),
        processing_class=AutoTokenizer.from_pretrained(job.model),
        data_collator=transformers.default_data_collator,
    )
    return train(trainer, job)


def sorting(job: Any) -> dict[str, Any]:
    return {"train_sampling_strategy": "group_by_length" if job.sorted else "random"}


def finetune(job: Any) -> Result:
    """As in trueup, there is no dropout, and the auxiliary loss leaves out padding and the last mark."""
    from peft import get_peft_model

    class WithLanguageLoss(transformers.Trainer):
        def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Any:
            output = model(**inputs, output_hidden_states=True, use_cache=False)
            loss, real = output.loss, inputs["attention_mask"][:, 2:].bool()
            if job.lm_weight:
                with self.accelerator.autocast():
                    logits = output.hidden_states[-1][:, :-2][real] @ model.get_input_embeddings().weight.T
                targets = inputs["input_ids"][:, 1:-1][real]
                loss = loss + job.lm_weight * torch.nn.functional.cross_entropy(logits.float(), targets)
            return loss

    model = get_peft_model(load(AutoModelForSequenceClassification, job.model, job), lora("SEQ_CLS"))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    trainer = WithLanguageLoss(
        model,
        transformers.TrainingArguments(**training(job), **sorting(job), warmup_steps=0.05),
        train_dataset=Dataset.from_list(records(job.tokens)),
        processing_class=AutoTokenizer.from_pretrained(job.model),
    )
    trainer.model_accepts_loss_kwargs = False  # the loss is a mean, to be divided among the micro-batches
    return train(trainer, job)


def translate(job: Any) -> Result:
    """The paper's optimizer, schedule and label smoothing."""
    model = load(transformers.AutoModelForSeq2SeqLM, job.model, job, attn_implementation=job.attention)
    tokenizer = AutoTokenizer.from_pretrained(job.model, model_input_names=["input_ids", "attention_mask"])
    options = training(job) | sorting(job) | {"num_train_epochs": job.epochs, "label_smoothing_factor": 0.1}
    options |= {"lr_scheduler_type": "inverse_sqrt", "warmup_steps": 200, "adam_beta2": 0.98}
    trainer = transformers.Seq2SeqTrainer(
        model,
        transformers.Seq2SeqTrainingArguments(**options),
        transformers.DataCollatorForSeq2Seq(tokenizer, model),
        Dataset.from_list(records(job.tokens)),
        processing_class=tokenizer,
    )
    return train(trainer, job)


def sample(job: Any) -> Result:
    model, tokenizer = load(AutoModelForCausalLM, job.model, job), AutoTokenizer.from_pretrained(job.model)
    batch = tokenizer.pad(records(job.tokens), padding_side="left", return_tensors="pt").to(DEVICE)
    options = {"do_sample": True, "top_k": 0, "eos_token_id": None, "cache_implementation": job.cache}
    # On a GPU, a static cache compiles the model for its size, so the warm-up is as long as the job.
    for _ in ("warm-up", "timed"):
        started = time.perf_counter()
        model.generate(**batch, max_new_tokens=job.new_tokens, **options).tolist()
    return {"seconds": time.perf_counter() - started}


def write(job: Any, tokenizer: Any, generate: Any) -> Result:
    """The texts go in batches of like length. What is written is left beside `out`."""
    started, texts, written = time.perf_counter(), records(job.texts), {}
    ids = tokenizer(texts)["input_ids"]
    order = sorted(range(len(texts)), key=lambda index: len(ids[index]))
    for first in range(0, len(order), job.micro_batch):
        part = order[first : first + job.micro_batch]
        batch = tokenizer.pad({"input_ids": [ids[index] for index in part]}, return_tensors="pt").to(DEVICE)
        found = generate(batch, batch["input_ids"].shape[1])
        written.update(zip(part, tokenizer.batch_decode(found, skip_special_tokens=True), strict=True))
    seconds = time.perf_counter() - started
    lines = [written[index].strip().partition("\n")[0] for index in range(len(texts))]
    Path(job.out).with_suffix(".json").write_text(json.dumps(lines), encoding="utf-8")
    return {"seconds": seconds}


def beams(job: Any) -> Result:
    model = load(transformers.AutoModelForSeq2SeqLM, job.model, job, attn_implementation=job.attention)

    def generate(batch: Any, length: int) -> Any:
        return model.generate(**batch, max_length=3 * length + 10, cache_implementation=job.cache)

    return write(job, AutoTokenizer.from_pretrained(job.model), generate)


def prompted(job: Any) -> Result:
    model = load(AutoModelForCausalLM, job.model, job)
    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    stops = [tokenizer.eos_token_id, *(token for token, piece in enumerate(pieces) if "\n" in piece)]
    options = {"eos_token_id": stops, "pad_token_id": stops[0], "cache_implementation": job.cache}

    def generate(batch: Any, length: int) -> Any:
        return model.generate(**batch, max_new_tokens=128, do_sample=False, **options)[:, length:]

    return write(job, tokenizer, generate)


def score(job: Any) -> Result:
    model, tokenizer = (
        load(AutoModelForSequenceClassification, job.model, job),
        AutoTokenizer.from_pretrained(job.model),
    )
    classify = transformers.pipeline(
        "text-classification", model, tokenizer=tokenizer, function_to_apply="none", device=DEVICE
    )
    started = time.perf_counter()
    pairs = records(job.data)
    conversations = [pair["prompt"] + pair[side] for pair in pairs for side in ("chosen", "rejected")]
    classify(
        sorted(tokenizer.apply_chat_template(conversations, tokenize=False), key=len),
        batch_size=job.micro_batch,
    )
    return {"seconds": time.perf_counter() - started}


if __name__ == "__main__":
    jobs = {
        function.__name__: function
        for function in (sft, reward, ppo, pretrain, finetune, translate, sample, beams, prompted, score)
    }
    print(json.dumps(jobs[sys.argv[1]](SimpleNamespace(**json.loads(sys.argv[2])))))
