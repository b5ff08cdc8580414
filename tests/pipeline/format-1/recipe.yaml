# The resolved recipe of this trueup run. Paths are relative to this file.
model: inputs/model
about: null
seed: 0
held_out: 0.3
device: auto
precision: auto
gradient_checkpointing: false
lora:
  rank: 1
pretrain:
  data: inputs/text.txt
  steps: 2
  epochs: null
  batch_size: 16
  max_length: null
  learning_rate: null
  lora: null
  size: null
  vocab_size: null
sft:
  data: inputs/chats.jsonl
  steps: 12
  epochs: null
  batch_size: 16
  max_length: null
  learning_rate: 0.05
  lora: null
label:
  scorer: inputs/scorer.py:short
  data: null
  prompts: 6
  samples_per_prompt: 3
  max_length: null
  max_new_tokens: null
  temperature: 1.0
  flip: 0.0
reward:
  data: null
  steps: 2
  epochs: null
  batch_size: 16
  max_length: null
  learning_rate: null
  lora: null
  calibration_prompts: 64
ppo:
  data: null
  reward: null
  judge: null
  episodes: 1024
  steps: 1
  batch_size: 2
  epochs: 2
  samples_per_prompt: 1
  max_length: null
  max_new_tokens: 4
  temperature: 1.0
  learning_rate: null
  lora: true
  kl_weight: 0.05
  kl_target: null
  kl_budget: null
  unfinished_penalty: null
  clip: 0.2
  gae_lambda: 0.95
  test_prompts: 128
