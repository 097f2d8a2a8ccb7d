# The audit paper's ResNet-18 on CIFAR-100 and, with two options, its ResNet-50.
#
#   otk benchmark --config audit_paper --config audit_cifar100
#   otk benchmark --config audit_paper --config audit_cifar100 --model.network cifar/resnet50 --training.weight_decay 5e-4
data:
  class_path: CIFAR100
training: {lr: 0.1, weight_decay: 2.5e-3, schedule: plateau}
trainer:
  max_epochs: 200
scenarios:
  - {classes: [apple]}
methods:
  - class_path: SCRUB
    init_args: {gamma: 1, alpha: 0.5, forget_epochs: 5, epochs: 5, optimizer: adam, milestones: [2], forget_batch_size: 128, batch_size: 128}
  - Amnesiac
  - {class_path: BoundaryShrink, init_args: {epsilon: 0.05}}
  - UNSIR
  - {class_path: SSD, init_args: {baseline: retained, batch_size: 128}}
  - POURP
  - {class_path: POURD, init_args: {epochs: 100}}
