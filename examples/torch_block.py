from torch import nn

import ffn_lab.layers


@ffn_lab.layers.register_block("mish_glu")
class MishGLU(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return self.down(nn.functional.mish(self.gate(x)) * self.up(x))
