# GPT-2 memorizes 6,000 synthetic profiles, and then forgets their private attributes. It needs a GPU.
#
#   otk fit --config language --out profiles.ckpt
#   otk attach --model.weights profiles.ckpt --data Profiles
#   otk unlearn --classes password phone
#   otk audit --data Profiles
#
# On two CPU cores, use `--model.network lm/distilbert/distilgpt2`, with `--data.count 500` wherever there is data.
model:
  network: lm/openai-community/gpt2
  pretrained: true
  options: {freeze_embeddings: true, resid_pdrop: 0, embd_pdrop: 0, attn_pdrop: 0}
data:
  class_path: Profiles
  init_args: {batch_size: 32}
training: {lr: 0.001, weight_decay: 0, warmup: 0.1}
trainer: {max_epochs: 12, precision: bf16-mixed, limit_val_batches: 0, enable_checkpointing: false}
