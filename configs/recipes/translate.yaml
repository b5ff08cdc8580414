# The Transformer of 2017, small enough for a laptop, from English to German on the Multi30k captions.
held_out: 0.02
translate:
  data: {path: "bentrevett/multi30k:train", columns: {prompt: en, answer: de}}
