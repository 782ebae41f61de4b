# ResNet-50 on ImageNet, with MosaicML's hot methods, for a scale_schedule_ratio above 2.6. Pass --datadir.
model: {resnet50: {initializers: [kaiming_normal, bn_uniform, linear_log_constant_bias]}}
task: sigmoid_classification
train_dataset: {imagenet: {datadir: ~/datasets/imagenet, crop_size: 176}}
val_dataset: {imagenet: {datadir: ~/datasets/imagenet, resize_size: 232, crop_size: 224}}
batch_size: 2048
max_duration: 90ep
scale_schedule_ratio: 3.0
optimizer: {decoupled_sgdw: {lr: 2.048, momentum: 0.875, weight_decay: 3e-4}}
schedulers: [{cosine_decay: {t_warmup: 8ep}}]
methods:
  - blurpool
  - ema: {half_life: 100ba, update_interval: 20ba}
  - label_smoothing: {smoothing: 0.13}
  - progressive_resizing: {initial_scale: 0.6, delay_fraction: 0.2, finetune_fraction: 0.2}
  - mixup: {alpha: 0.25}
  - sam: {rho: 0.5, interval: 5}
  - colout: {p_row: 0.05, p_col: 0.05, per_batch: true}
  - randaugment: {depth: 1, severity: 10}
  - stochastic_depth: {stochastic_method: sample, drop_distribution: linear, drop_rate: 0.1}
