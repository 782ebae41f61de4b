# EfficientNet-B0 on ImageNet, with Composer's baseline. Pass --datadir.
# Composer published 76.63% for it, which was not reproduced here.
model: {efficientnetb0: {drop_connect_rate: 0.2}}
train_dataset: {imagenet: {datadir: ~/datasets/imagenet, crop_size: 224}}
val_dataset: {imagenet: {datadir: ~/datasets/imagenet, resize_size: 256, crop_size: 224}}
batch_size: 4096
max_duration: 400ep
optimizer: {rmsprop: {lr: 0.08, momentum: 0.9, alpha: 0.9, eps: 0.01, weight_decay: 1e-5}}
schedulers: [{cosine_decay: {t_warmup: 16ep}}]
