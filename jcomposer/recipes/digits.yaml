# An MLP on the shipped digits set. It needs no download, and takes seconds.
model: {mlp: {hidden: [256, 128]}}
train_dataset: digits
val_dataset: digits
batch_size: 64
eval_batch_size: 512
max_duration: 40ep
eval_interval: 10ep
save_interval: 10ep
optimizer: {adamw: {lr: 5e-3, weight_decay: 0.05}}
schedulers: [{cosine_decay: {t_warmup: 1ep}}]
methods: [{label_smoothing: {smoothing: 0.1}}]
