# The resolved config of this run, written by jcomposer.
run_name: old
seed: 17
model:
  mlp:
    hidden: [4]
    initializers: []
task: null
tokenizer: null
train_dataset:
  digits: {split: null, shuffle: null, limit: 40, drop_last: null}
val_dataset:
- dataset:
    digits: {split: null, shuffle: null, limit: 16, drop_last: null}
  label: eval
batch_size: 8
eval_batch_size: null
microbatch_size: auto
microbatches: null
max_duration: 8ba
scale_schedule_ratio: 1.0
replan: false
eval_interval: [1ba]
eval_first: false
log_interval: [1ba]
optimizer:
  sgd:
    lr: 0.1
    momentum: 0.9
    dampening: 0.0
    nesterov: false
    weight_decay: 0.0
    param_groups: []
schedulers: []
step_schedulers_every_batch: true
methods: []
device: auto
precision: auto
parallelism:
  replicas: 1
  fsdp: null
  tensor: 1
  sequence: 1
  expert: 1
  layer_plan: {}
  reshard_after_forward: null
activation_checkpointing: null
scan_layers: auto
memory_limit: null
dist_timeout: 300
deterministic: false
fast_paths: true
tune_allocator: true
compile_cache: true
run_dir: old
save_folder: null
save_interval: [1ep, 1800sec]
save_filename: null
save_weights_only: false
save_grace_period: 120sec
keep_last: 1
keep_best: null
keep_every: null
autoresume: true
allow_changes: []
load_path: null
load_weights_only: false
load_strict_model_weights: true
load_ignore_keys: []
callbacks:
- early_stopper: {monitor: accuracy, dataloader_label: null, comp: null, min_delta: 1.0, patience: 4ba}
loggers: []
