version: 1
routing: round-robin
restart_wait: 30
models:
  - model: someone/large
    name: large
    replicas: {min: 1, max: 3, target: 8, up_after: 5, down_after: 60}
    resources: {cores: 4, gpu_memory: 24GB, custom: {fast_disk: 1}}
    options: {quantization: int8, max-num-seqs: 16, enable_prefix_caching: false}
  - model: someone/small
    replicas: 1-2
