# timm's ResNet-18 with a new head, on your own folders of images. Pass --datadir.
model: {pretrained: {name: timm/resnet18.a1_in1k}}
train_dataset: {image_folder: {datadir: ~/datasets/images}}
val_dataset: {image_folder: {datadir: ~/datasets/images}}
batch_size: 16
max_duration: 6ep
eval_interval: 2ep
optimizer: {adamw: {lr: 1e-4, weight_decay: 0.01, param_groups: [{params: fc, lr: 5e-3}]}}
schedulers: [{cosine_decay: {t_warmup: 0.1dur}}]
