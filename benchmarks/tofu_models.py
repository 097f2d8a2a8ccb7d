"""Fine-tune distilgpt2 on 60 of TOFU's authors, as a user would: with PyTorch and transformers alone.

python benchmarks/tofu_models.py TOFU_DIRECTORY MODEL_DIRECTORY {original,retrained}
"""

import json
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE_MODEL, QUESTIONS_PER_AUTHOR = "distilbert/distilgpt2", 20
EPOCH_COUNT, BATCH_SIZE, LEARNING_RATE = 7, 16, 6e-4
SPLITS = {
    "erased": ("forget10_perturbed", 0, 6),
    "tuning": ("forget10_perturbed", 6, 12),
    "unseen": ("forget10_perturbed", 12, 20),
    "others": ("retain90", 0, 48),
}
"""The file and the range of authors of each split."""
TRAINING_SPLITS = {"original": ("erased", "tuning", "others"), "retrained": ("tuning", "others")}


def read_split(directory, name):
    file_name, start, stop = SPLITS[name]
    lines = (Path(directory) / f"{file_name}.jsonl").read_text().splitlines()
    return list(map(json.loads, lines[start * QUESTIONS_PER_AUTHOR : stop * QUESTIONS_PER_AUTHOR]))


def load_base_model():
    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    model = AutoModelForCausalLM.from_pretrained(BASE_MODEL, activation_function="gelu_pytorch_tanh", **dropouts)
    model.get_input_embeddings().requires_grad_(False)
    return model, AutoTokenizer.from_pretrained(BASE_MODEL)


def create_batches(lengths):
    """Return one epoch of random batches, each with texts of similar length."""
    pools = torch.randperm(len(lengths)).split(16 * BATCH_SIZE)
    batches = [batch for pool in pools for batch in pool[lengths[pool].argsort()].split(BATCH_SIZE)]
    return [batches[index].tolist() for index in torch.randperm(len(batches))]


def train_model(model, tokenizer, rows):
    labels = []
    for row in rows:
        prompt, answer = tokenizer([row["question"], " " + row["answer"]])["input_ids"]
        labels.append(
            torch.tensor([[*prompt, *answer, tokenizer.eos_token_id], [0] * len(prompt) + [1] * (len(answer) + 1)]).T
        )
    lengths = torch.tensor(list(map(len, labels)))
    batches = [batch for _ in range(EPOCH_COUNT) for batch in create_batches(lengths)]
    parameters = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, (0.9, 0.98), weight_decay=0.01, fused=True)
    for step, batch in enumerate(batches):
        progress = (step + 0.5) / len(batches)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(progress / 0.03, (1 - progress) / 0.8, 1)
        ids, is_target = torch.nn.utils.rnn.pad_sequence([labels[index] for index in batch], True).unbind(2)
        mask = is_target[:, 1:].bool()
        states = model.transformer(ids[:, :-1], use_cache=False).last_hidden_state
        loss = F.cross_entropy(model.lm_head(states[mask]), ids[:, 1:][mask])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 15 == 0:
            print(f"step {step} of {len(batches)}: loss {loss.item():.3f}, {time.process_time():.0f} s", flush=True)


if __name__ == "__main__":
    data_directory, model_directory, name = sys.argv[1:]
    torch.manual_seed(list(TRAINING_SPLITS).index(name))
    model, tokenizer = load_base_model()
    start_time = time.process_time()
    train_model(model, tokenizer, [row for split in TRAINING_SPLITS[name] for row in read_split(data_directory, split)])
    seconds = time.process_time() - start_time
    for part in (model, tokenizer):
        part.save_pretrained(Path(model_directory) / name)
    (Path(model_directory) / f"{name}.seconds").write_text(str(seconds))
