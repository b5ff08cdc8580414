# GPT-2 in small: a pre-LN decoder that only learns from text.
# For a published size, set pretrain.architecture to gpt2-small, gpt2-medium, gpt2-large or gpt2-xl.
pretrain:
  data: roneneldan/TinyStories:train[:20000]
  architecture: gpt2
