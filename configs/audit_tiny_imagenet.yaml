# The audit paper's pretrained ResNet-18 on Tiny ImageNet.
#
#   otk benchmark --config audit_paper --config audit_tiny_imagenet
model: {network: torchvision/resnet18, pretrained: true, image_size: 64}
data:
  class_path: TinyImageNet
  init_args: {batch_size: 256}
training: {schedule: plateau}
trainer:
  max_epochs: 200
scenarios:
  - {classes: [n01443537]}
methods:
  - class_path: SCRUB
    init_args: {gamma: 1, alpha: 0.5, forget_epochs: 5, epochs: 4, optimizer: adam, milestones: [2], forget_batch_size: 128, batch_size: 128}
  - {class_path: Amnesiac, init_args: {epochs: 3, lr: 1.0e-4}}
  - {class_path: BoundaryShrink, init_args: {epochs: 5}}
  - class_path: UNSIR
    init_args: {noise_images: 16, retained_per_class: 450, noise_steps: 20, noise_lr: 0.01, noise_penalty: 0.2, noise_copies: 15, impair_epochs: 6, impair_lr: 0.003, repair_epochs: 8, repair_lr: 0.008}
  - {class_path: SSD, init_args: {alpha: 50, baseline: retained, batch_size: 128}}
  - POURP
  - {class_path: POURD, init_args: {epochs: 100}}
