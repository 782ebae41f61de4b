# ResNet-20 on CIFAR-10, with Composer's settings for ResNet-56. Pass --datadir, or it downloads to ~/datasets.
model: {resnet20_cifar10: {initializers: [kaiming_normal, bn_uniform]}}
train_dataset: {cifar10: {datadir: ~/datasets, download: true}}
val_dataset: {cifar10: {datadir: ~/datasets, download: true}}
batch_size: 1024
max_duration: 160ep
optimizer: {decoupled_sgdw: {lr: 1.2, momentum: 0.9, weight_decay: 2e-3}}
schedulers: [{multistep: {t_warmup: 5ep, milestones: [80ep, 120ep], gamma: 0.1}}]
