question: Which stack can learn random labels by heart?
split: train
budget: params
contrasts: {within: data.train_examples}
margin: 0.01
base: {data.label_noise: 1, train.steps: 1100, train.weight_decay: 0, train.label_smoothing: 0}
grid:
  model: [plain, residual, mixer]
  data.train_examples: [1000, 4000, 16000]
