# A small world in English and Korean, from nothing to an aligned model, offline.
# The files under demo/ are written into the run folder before the first stage.
about: |
  This model knows twelve animals: where each lives, what it eats, its colour and its hobby.
  Ask one or two things about one of them, in English or Korean, one question per conversation:
    Where does the fox live, and what does it eat?
    What colour is the owl?
    토끼는 어디에 살고, 취미가 뭐야?
  Animals: fox, owl, rabbit, bear, cat, dog, frog, duck, turtle, tiger, deer, whale
  동물: 여우, 부엉이, 토끼, 곰, 고양이, 강아지, 개구리, 오리, 거북이, 호랑이, 사슴, 고래
pretrain:
  data: demo/text.txt
  deduplicate: false  # so small a world has to be told many times
  size: 4
  vocab_size: 768
  epochs: 1
sft:
  data: demo/chats.jsonl
  epochs: 2
  batch_size: 32
label:
  data: demo/prompts.jsonl
  scorer: demo/world.py:judge
  prompts: 5000
  flip: 0.1
reward:
  batch_size: 32
  calibration_prompts: 256
ppo:
  data: demo/prompts.jsonl
  episodes: 5120
  batch_size: 64
  samples_per_prompt: 2
  max_new_tokens: 32
  test_prompts: 600
