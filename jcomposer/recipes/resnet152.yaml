# ResNet-152 on ImageNet, with Composer's settings for ResNet-50. Pass --datadir.
model: {resnet152: {initializers: [kaiming_normal, bn_uniform]}}
train_dataset: {imagenet: {datadir: ~/datasets/imagenet, crop_size: 224}}
val_dataset: {imagenet: {datadir: ~/datasets/imagenet, resize_size: 256, crop_size: 224}}
batch_size: 2048
max_duration: 90ep
optimizer: {decoupled_sgdw: {lr: 2.048, momentum: 0.875, weight_decay: 5e-4}}
schedulers: [{cosine_decay: {t_warmup: 8ep}}]
