import torch

from linsys_hf._shared.muon import MuonWithAdamW


def test_muon_and_adamw_match_torch():
    torch.manual_seed(0)
    actual = [torch.zeros(24, 8, requires_grad=True), torch.zeros(8, requires_grad=True)]
    expected = [weight.detach().clone().requires_grad_() for weight in actual]
    optimizers = [
        MuonWithAdamW([{"params": actual[:1], "muon": True}, {"params": actual[1:]}], lr=0.1, weight_decay=0.5),
        torch.optim.Muon(expected[:1], lr=0.1, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(expected[1:], lr=0.1, weight_decay=0.5),
    ]
    for _ in range(3):
        for weight, other in zip(actual, expected, strict=True):
            weight.grad = torch.randn_like(weight)
            other.grad = weight.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (actual[0] - expected[0]).norm() < 0.03 * expected[0].norm()  # torch's works in bf16
    torch.testing.assert_close(actual[1], expected[1])
