# ResNet-50 on ImageNet, with MosaicML's mild methods, for a scale_schedule_ratio up to 0.75. Pass --datadir.
# Composer published 76.6% at this ratio, which was not reproduced here.
model: {resnet50: {initializers: [kaiming_normal, bn_uniform, linear_log_constant_bias]}}
task: sigmoid_classification
train_dataset: {imagenet: {datadir: ~/datasets/imagenet, crop_size: 176}}
val_dataset: {imagenet: {datadir: ~/datasets/imagenet, resize_size: 232, crop_size: 224}}
batch_size: 2048
max_duration: 90ep
scale_schedule_ratio: 0.36
optimizer: {decoupled_sgdw: {lr: 2.048, momentum: 0.875, weight_decay: 5e-4}}
schedulers: [{cosine_decay: {t_warmup: 8ep}}]
methods:
  - blurpool
  - ema: {half_life: 100ba, update_interval: 20ba}
  - label_smoothing: {smoothing: 0.08}
  - progressive_resizing: {initial_scale: 0.5, delay_fraction: 0.4, finetune_fraction: 0.2}
