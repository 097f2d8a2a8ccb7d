# The setting of the results in docs/benchmarks.md: an ImageNet ResNet-18, fine-tuned for two epochs at 64×64.
#
#   otk fit --config reference --data DIRECTORY --out original.ckpt
#   otk fit --config reference --data DIRECTORY --out reference.ckpt --data.exclude truck --seed_everything 1
#
# For a public dataset, name it instead: --data CIFAR100 --data.root data
model:
  network: resnet18.a1_in1k
  pretrained: true
  image_size: 64
training:
  optimizer: adamw
  lr: 0.002
  weight_decay: 0.05
  schedule: one_cycle
  warmup: 0.15
trainer:
  max_epochs: 2
  precision: bf16-mixed
  limit_val_batches: 0  # `otk test` measures the result
  enable_checkpointing: false  # --out is still written
