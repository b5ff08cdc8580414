# A new model that chats in Korean. For your own text, add pretrain.data=FILE.
# The judge under korean/ is written into the run folder. It checks form, which so small a model can learn;
# to learn from preferences instead, set reward.data.
about: |
  한국어로 짧게 말을 걸어 보세요. 작은 모델이어서 내용은 믿을 수 없습니다.
  문장이 자주 깨지면 --temperature 0을 붙여 보세요.
pretrain:
  data: wikimedia/wikipedia:20231101.ko:train[:5000]  # all of it is downloaded
  size: 6
  vocab_size: 8192
sft:
  data: beomi/KoAlpaca-v1.1a:train
  steps: 1500
  learning_rate: 0.002
  batch_size: 32
  max_length: 512
label:
  # Other prompts than SFT's: the model knows those by heart, and makes no mistakes to learn from.
  data: maywell/ko_Ultrafeedback_binarized:train[:4000]
  scorer: korean/judge.py:well_formed
  prompts: 4000
  samples_per_prompt: 8
reward:
  batch_size: 32
ppo:
  episodes: 12288
  batch_size: 64
  samples_per_prompt: 4
  kl_target: 3
  test_prompts: 500
