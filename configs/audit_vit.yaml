# The audit paper's ViT-Tiny on CIFAR-100, from scratch. The paper gives no patch size.
#
#   otk benchmark --config audit_paper --config audit_cifar100 --config audit_vit
model:
  network: vit_tiny_patch16_224
  options: {img_size: 32, patch_size: 4}
  image_size: 32
data:
  init_args: {batch_size: 256}
training: {optimizer: adamw, lr: 3.0e-4, weight_decay: 0.07, label_smoothing: 0.1, schedule: cosine, warmup: 0.0333, patience: null}
trainer:
  max_epochs: 300
methods:
  - class_path: SCRUB
    init_args: {gamma: 1, alpha: 0.5, forget_epochs: 5, epochs: 5, optimizer: adam, milestones: [2], forget_batch_size: 128, batch_size: 128}
  - Amnesiac
  - {class_path: BoundaryShrink, init_args: {epsilon: 0.3, lr: 1.0e-4}}
  - {class_path: UNSIR, init_args: {impair_lr: 1.0e-5, repair_lr: 3.0e-4, repair_weight_decay: 0.05}}
  - {class_path: SSD, init_args: {alpha: 50, baseline: retained, batch_size: 128}}
  - POURP
  - {class_path: POURD, init_args: {epochs: 10}}
