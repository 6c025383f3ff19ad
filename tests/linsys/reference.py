"""The model and the basin map as the paper states them, without optimizations.

It shares no code with the package. The tests compare against it, and the benchmarks time it.
"""

import torch
from torch.nn import functional as F


class ReferenceModel:
    def __init__(self, model, batch_size=1024):
        self.config, self.batch_size = model.config, batch_size
        self.weights = {name: weight.detach().clone().requires_grad_() for name, weight in model.named_parameters()}

    def apply_norm(self, name, x):
        return F.layer_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def apply_linear(self, name, x):
        return F.linear(x, self.weights[f"block.{name}.weight"], self.weights[f"block.{name}.bias"])

    def apply_loop(self, x, e, cos, sin):
        def rotate(heads):
            even, odd = heads[..., 0::2], heads[..., 1::2]
            return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)

        u = x + e
        projected = self.apply_linear("attn.c_attn", self.apply_norm("block.ln_1", u)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.config.num_attention_heads, -1)).transpose(1, 2) for part in projected)
        attended = F.scaled_dot_product_attention(rotate(q), rotate(k), v)
        h = u + self.apply_linear("attn.c_proj", attended.transpose(1, 2).flatten(2))
        h = h + self.apply_linear("mlp.2", F.gelu(self.apply_linear("mlp.0", self.apply_norm("block.ln_2", h))))
        return self.apply_norm("loop_ln", x + self.config.step_size * (h - u))

    def prepare_inputs(self, input_ids, slots):
        """Return the initial state and the constants of each loop."""
        e = F.embedding(input_ids, self.weights["wte.weight"])
        x = torch.zeros_like(e)
        x[:, -slots.shape[1] :] = slots
        size = self.config.hidden_size // self.config.num_attention_heads
        angles = torch.outer(torch.arange(e.shape[1]).to(e), 10_000 ** (-torch.arange(0, size, 2).to(e) / size))
        return x, (e, angles.cos(), angles.sin())

    def compute_logits(self, x):
        return self.apply_norm("ln_f", x[:, -self.config.num_unknowns :]) @ self.weights["wte.weight"].T

    def compute_slot_logits(self, input_ids, slots, loops):
        x, constants = self.prepare_inputs(input_ids, slots)
        for index in range(loops):
            if index == loops - self.config.grad_loops:
                torch.clear_autocast_cache()  # Weights that were cast under no_grad would get no gradient.
            with torch.set_grad_enabled(torch.is_grad_enabled() and index >= loops - self.config.grad_loops):
                x = self.apply_loop(x, *constants)
        return self.compute_logits(x)

    @torch.no_grad()
    def decode_digits(self, input_ids, slots, loops):
        """Run every trajectory for every loop, and return digits of shape (trajectories, loops, n)."""
        histories = []
        for ids, part in zip(input_ids.split(self.batch_size), slots.split(self.batch_size), strict=True):
            x, constants = self.prepare_inputs(ids, part)
            history = []
            for _ in range(loops):
                x = self.apply_loop(x, *constants)
                history.append(self.compute_logits(x)[..., : self.config.modulus].argmax(-1))
            histories.append(torch.stack(history, 1))
        return torch.cat(histories)

    def compute_field(self, tokens, res, loops, half_width=2.0, seed=29, center=(0.0, 0.0)):
        """Return the answer codes, settle times, and each unknown's settle time."""
        n, width, embedding = self.config.num_unknowns, self.config.hidden_size, self.weights["wte.weight"]
        radius = 0.1 * (n * width) ** 0.5
        generator = torch.Generator().manual_seed(seed)
        base, u1, u2 = (torch.randn(n, width, generator=generator, dtype=torch.float64) for _ in range(3))
        base, u1 = radius * base / base.norm(), u1 / u1.norm()
        u2 = u2 - u1 * (u1 * u2).sum()
        base, u1, u2 = (vector.float().to(embedding) for vector in (base, u1, u2 / u2.norm()))
        g = torch.linspace(-half_width, half_width, res, dtype=embedding.dtype, device=embedding.device)
        s, t = (center[0] + g)[:, None, None, None], (center[1] + g)[None, :, None, None]
        slots = (base + radius * (s * u1 + t * u2)).flatten(0, 1)
        digits = self.decode_digits(
            torch.as_tensor(tokens, device=embedding.device).expand(res * res, -1), slots, loops
        ).cpu()
        changes = (digits[:, 1:] != digits[:, :-1]) * torch.arange(1, loops)[:, None]
        by_unknown = F.pad(changes, (0, 0, 1, 0)).amax(1).reshape(res, res, n)
        codes = (digits[:, -1] * self.config.modulus ** torch.arange(n)).sum(-1).reshape(res, res)
        return codes.numpy(), by_unknown.amax(-1).numpy(), by_unknown.numpy()
