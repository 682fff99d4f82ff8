# Logistic or linear regression, trained like the stacks.
model:
  block: dense
  hidden: []
  zero_head: true
