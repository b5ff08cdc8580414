# GPT-1 in small: a post-LN decoder learns from text, and is then fine-tuned for one task with labels.
pretrain:
  data: roneneldan/TinyStories:train[:20000]
  architecture: gpt1
finetune:
  data: stanfordnlp/sst2:train
