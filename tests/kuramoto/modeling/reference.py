"""The block's equations, transcribed index by index with no regard for speed."""

import torch


def normalize(x):
    return x / x.norm(dim=-1, keepdim=True)


def compute_reference_coupling(block, u, visible):
    """u: (tokens, width) of one sequence; visible[t, s]: whether t sees s. Returns a: (heads, tokens, tokens)."""
    tokens = block.tokens
    p = (u @ tokens.match.weight.T + tokens.match.bias) / (1.25 * 0.004 * (block.d_model / 3) ** 0.5)

    def compute_directions(lags, bias):
        t = torch.arange(len(u), device=u.device)
        earlier = [(t - j).clamp(min=0) for j in range(4)]
        rows = sum(lags[j] * p[s] * ((t >= j) & visible[t, s])[:, None] for j, s in enumerate(earlier))
        x = 60 * (rows + bias).view(len(u), 4, 64)
        return x / (x.square().sum(-1, keepdim=True) + 0.08**2).sqrt()

    cosines = torch.einsum(
        "tmd,smd->mts", compute_directions(tokens.query_lags, tokens.query_bias), compute_directions(tokens.key_lags, 0)
    )
    return (20 * cosines).masked_fill(~visible, -torch.inf).softmax(-1)


def compute_reference_states(block, h, steps, visible=None):
    """h: (tokens, width). Returns x and z, each (tokens, H, N)."""
    free = block.dynamics == "free"
    J, A = block.J, block.Om - block.Om.transpose(1, 2)
    Jq = torch.zeros_like(J) if block.Jq is None else block.Jq
    u = h if block.dynamics == "original" else (h / h.abs().mean(-1, keepdim=True)).clamp(-4, 4)
    c = (u @ block.cond.weight.T + block.cond.bias).reshape(-1, block.H, block.N)
    if free:
        J, Jq, A = 5 * J, 5 * Jq, 5 * A
        c = c * (1 / 0.004 if block.couple_tokens else 4 / 0.025) / (1.25 * (block.N * block.d_model / 3) ** 0.5)
    if block.drive_length:
        c = block.drive_length * normalize(c)
    if block.coupling_cap:
        norms = J.abs().sum(1) + Jq.abs().sum(1) + A.flatten(1).norm(dim=1)
        shrink = (block.coupling_cap / norms).clamp(max=1)
        J, Jq, A = shrink[:, None] * J, shrink[:, None] * Jq, shrink[:, None, None] * A
    quarter = torch.block_diag(*[torch.tensor([[0.0, -1.0], [1.0, 0.0]])] * (block.N // 2)).to(h)
    a = compute_reference_coupling(block, u, visible) if block.couple_tokens else None

    x = normalize(c if free else block.x0).expand_as(c)
    for step in range(steps):
        y = torch.einsum("ij,tjn->tin", J, x) + c
        if block.Jq is not None:
            y = y + torch.einsum("ij,nm,tjm->tin", Jq, quarter, x)
        if a is not None:
            mean = torch.einsum("mts,smd->tmd", a, x.reshape(len(x), 4, -1)).flatten(1)
            y = y + (36 * mean @ block.tokens.V.T).view(y.shape)
        if block.dynamics == "original":
            y = y - (x * y).sum(-1, keepdim=True) * x
        z = x + block.dt * (torch.einsum("inm,tim->tin", A, x) + y)
        x = normalize(z)
        if block.grad_steps and step < steps - block.grad_steps:
            x = x.detach()
    return x, z


def compute_reference_output(block, h, steps=None, visible=None):
    tokens = h.reshape(-1, h.shape[-1])
    x, z = compute_reference_states(block, tokens, steps or block.steps, visible)
    r = (torch.einsum("gi,tin->tgn", block.M, x).square().sum(-1) + 1e-8).sqrt()
    state = z * block.N**0.5 / 5 if block.dynamics == "free" else x
    update = block.gain * (torch.cat([state.flatten(1), r], dim=1) @ block.out.weight.T + block.out.bias)
    if block.dynamics != "original":
        factor = (32 / block.H) ** 0.5 if block.dynamics == "stable" else 1 / (block.H * block.N)
        update = update * tokens.abs().mean(-1, keepdim=True) * factor
    return h + update.reshape(h.shape)
