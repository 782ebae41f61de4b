# UNet on BraTS, with Composer's baseline. Pass --datadir.
# Composer published a Dice of 69.1 for it, which was not reproduced here.
model: unet
train_dataset: {brats: {datadir: ~/datasets/brats}}
val_dataset: {brats: {datadir: ~/datasets/brats}}
seed: 0
batch_size: 64
eval_batch_size: 64
max_duration: 200ep
optimizer: {radam: {lr: 1e-3, weight_decay: 1e-4}}
