# Composer's small convolutional network on MNIST. Pass --datadir, or it downloads to ~/datasets.
model: {mnist_classifier: {initializers: [kaiming_normal]}}
train_dataset: {mnist: {datadir: ~/datasets, download: true}}
val_dataset: {mnist: {datadir: ~/datasets, download: true}}
batch_size: 64
eval_batch_size: 1000
max_duration: 4ep
log_interval: 100ba
optimizer: {decoupled_sgdw: {lr: 0.1, momentum: 0.9, nesterov: true, weight_decay: 1e-4}}
schedulers: [{linear: {t_warmup: 0.05dur}}]
methods: [{label_smoothing: {smoothing: 0.05}}]
