# What was best at the preset's size on the validation split of Tiny Shakespeare. No study reads it.
train:
  learning_rate: 0.011
  weight_decay: 0.05
  cooldown: 0.99
