# The first 15 classes of CIFAR-100, one request each, reduced for one CPU core. Pass it after `reference`.
#
#   otk benchmark --config reference --config cifar100_sequence --data DIRECTORY
scenarios:
  - classes: [apple, aquarium_fish, baby, bear, beaver, bed, bee, beetle, bicycle, bottle, bowl, boy, bridge, bus, butterfly]
    sequential: true
    tune_on: [rocket]
modes: [knockout, paper]
methods:
  - NegGrad
  - {class_path: SSD, init_args: {subsample: 0.1}}
  - {class_path: Finetune, init_args: {subsample: 0.1, epochs: 1}}
