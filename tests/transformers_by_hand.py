"""Small transformers, each spelled as its family is in the wild."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, HEADS, HEAD = 48, 4, 12


def padding_mask(x: Tensor) -> Tensor:
    """Sample i may not see its last i + 1 positions."""
    lengths = torch.arange(x.size(1) - 1, x.size(1) - 1 - x.size(0), -1).clamp_min(1)
    return (torch.arange(x.size(1)) < lengths[:, None])[:, None, None]


def additive(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -3.4028234663852886e38)


def causal_mask(queries: int, keys: int) -> Tensor:
    return torch.arange(keys) <= torch.arange(keys - queries, keys)[:, None]


class Attend(nn.Module):
    """Gives (batch, position, head, feature), from a boolean mask."""

    __constants__ = ("is_eager",)

    def __init__(self, is_eager):
        super().__init__()
        self.is_eager, self.scale = is_eager, HEAD**-0.5

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        if self.is_eager:
            scores = torch.matmul(q, k.transpose(2, 3)) * self.scale + additive(mask)
            y = torch.matmul(F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype), v)
        else:
            y = F.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
            y = y.reshape(y.size(0), -1, q.size(2), v.size(3))
        return y.transpose(1, 2).contiguous()


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        wide = x.to(torch.float32)
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Block(nn.Module):
    def __init__(self, is_eager, key_heads=HEADS):
        super().__init__()
        self.embed, self.q, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.k, self.v = (nn.Linear(WIDTH, key_heads * HEAD) for _ in range(2))
        self.up, self.down = nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attend, self.head = Attend(is_eager), HEAD

    def heads(self, y: Tensor, x: Tensor) -> Tensor:
        return y.view(x.size(0), x.size(1), -1, self.head).transpose(1, 2)

    def merged(self, y: Tensor, x: Tensor) -> Tensor:
        return self.out(y.reshape(x.size(0), x.size(1), -1).contiguous())


class Bert(Block):
    """Also RoBERTa and DistilBERT, and without the mask ViT."""

    def forward(self, x):
        x = self.embed(x)
        q, k, v = self.heads(self.q(x), x), self.heads(self.k(x), x), self.heads(self.v(x), x)
        x = self.first(self.merged(self.attend(q, k, v, padding_mask(x)), x) + x)
        return self.second(self.down(F.gelu(self.up(x))) + x)


class Gpt2(Block):
    def __init__(self, is_eager):
        super().__init__(is_eager)
        self.weight = nn.Parameter(torch.randn(WIDTH, 3 * WIDTH) / 7)
        self.bias, self.width = nn.Parameter(torch.randn(3 * WIDTH)), WIDTH

    def forward(self, x):
        x = self.embed(x)
        h = self.first(x)
        rows = torch.addmm(self.bias, h.view(-1, h.size(-1)), self.weight)
        q, k, v = rows.view(h.size(0), h.size(1), 3 * self.width).split(self.width, 2)
        mask = causal_mask(x.size(1), x.size(1))
        x = x + self.merged(self.attend(self.heads(q, h), self.heads(k, h), self.heads(v, h), mask), x)
        y = self.up(self.second(x))
        return x + self.down(0.5 * y * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (y + 0.044715 * y**3.0))))


class T5(Block):
    def __init__(self, is_eager):
        super().__init__(is_eager)
        self.first, self.second = RmsNorm(), RmsNorm()
        self.slopes = nn.Parameter(torch.randn(HEADS))

    def forward(self, x):
        x = self.embed(x)
        h = self.first(x)
        q, k, v = self.heads(self.q(h), h), self.heads(self.k(h), h), self.heads(self.v(h), h)
        places = torch.arange(x.size(1))
        bias = ((places - places[:, None]).abs()[:, :, None] * self.slopes).permute(2, 0, 1)[None]
        scores = torch.matmul(q, k.transpose(3, 2)) + bias + additive(padding_mask(x))
        y = torch.matmul(F.softmax(scores.float(), dim=-1).type_as(scores), v)
        x = x + self.merged(y.transpose(1, 2).contiguous(), x)
        return x + self.down(F.relu(self.up(self.second(x))))


class Whisper(Block):
    """Attends to a shorter memory, and scales its queries first."""

    def forward(self, x):
        x, memory = self.embed(x), x[:, ::2]
        h = self.first(x)
        q = self.heads(self.q(h) * 0.5, h).contiguous()
        k, v = (
            self.heads(self.k(memory), memory).contiguous(),
            self.heads(self.v(memory), memory).contiguous(),
        )
        x = x + self.merged(self.attend(q, k, v, padding_mask(memory)), x)
        return x + self.down(F.gelu(self.up(self.second(x))))


def rotate_half(x: Tensor) -> Tensor:
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def repeat_kv(x: Tensor, repeats: int) -> Tensor:
    batch, heads, length, features = x.shape
    wide = x[:, :, None, :, :].expand(batch, heads, repeats, length, features)
    return wide.reshape(batch, heads * repeats, length, features)


class Llama(Block):
    """Takes cached keys and values, and gives the longer ones too."""

    def __init__(self, is_eager):
        super().__init__(is_eager, key_heads=HEADS // 2)
        self.first, self.second, self.gate = RmsNorm(), RmsNorm(), nn.Linear(WIDTH, 64)
        self.register_buffer("frequencies", 0.5 ** torch.arange(HEAD // 2))
        self.register_buffer("empty", torch.zeros(0))

    def forward(self, x, keys, values):
        angles = torch.arange(keys.size(2), keys.size(2) + x.size(1))[None, :, None] * self.frequencies
        angles = torch.cat([angles, angles], -1)
        cos, sin = angles.cos().unsqueeze(1), angles.sin().unsqueeze(1)
        keys, values = torch.cat([self.empty, keys], -2), torch.cat([self.empty, values], -2)
        return self.layer(self.embed(x), cos, sin, keys, values)

    def layer(self, x: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor):
        h = self.first(x)
        q, k, v = self.heads(self.q(h), h), self.heads(self.k(h), h), self.heads(self.v(h), h)
        q, k = q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin
        keys, values = torch.cat([keys, k], -2), torch.cat([values, v], -2)
        y = self.attend(q, repeat_kv(keys, 2), repeat_kv(values, 2), causal_mask(x.size(1), keys.size(2)))
        x = x + self.merged(y, h)
        h = self.second(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h)), keys, values


class Torchs(nn.Module):
    def __init__(self, is_eager):
        super().__init__()
        self.net = nn.Transformer(WIDTH, HEADS, 1, 1, 64, batch_first=True, norm_first=is_eager)

    def forward(self, x):
        return self.net(x, x[:, ::2])


def arguments(family, batch, length, cached=3):
    x = torch.randn(batch, length, WIDTH)
    if family is not Llama:
        return (x,)
    return x, *(torch.randn(batch, HEADS // 2, cached, HEAD) for _ in range(2))
