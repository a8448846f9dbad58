import torch

from bench.data.sources import digits
from bench.machine import devices
from defenses import sodef


def test_sodef_is_stable_accurate_and_solved_as_torchdiffeq_would(model, train, monkeypatch):
    monkeypatch.setitem(sodef.MIN_EPOCH_IMAGES, "stability", 1)
    monkeypatch.setitem(sodef.MIN_EPOCH_IMAGES, "output", 1)
    with devices.seeded(0):
        state = {name: tensor.detach() for name, tensor in sodef.Sodef().fit(model, train).items()}
    torch.testing.assert_close(state["reduction"] @ state["reduction"].T, torch.eye(64), atol=1e-4, rtol=0)
    flow = sodef.Flow(state["flow_weight"], state["flow_bias"])
    starts = train.features @ state["reduction"].T
    jacobian = torch.autograd.functional.jacobian(lambda point: flow(None, point), starts[0])
    torch.testing.assert_close(flow.jacobian_diagonal(starts[:1])[0], jacobian.diagonal())
    assert flow.jacobian_diagonal(starts).max() < 0

    starts = starts[:16].requires_grad_()
    ends = flow.solve_lean(starts), flow.solve(starts, "rk4")
    torch.testing.assert_close(*ends, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(end.sum(), starts)[0] for end in ends), atol=1e-3, rtol=1e-3)

    slopes = [torch.autograd.grad(flow.solve(starts, solver).sum(), starts)[0] for solver in ("rk4", "dopri5")]
    assert torch.cosine_similarity(*slopes).min() > 0.99

    images = digits("test").images()
    labels = digits("test").labels
    for solver in ("rk4", "dopri5"):
        defended = sodef.Sodef(solver=solver).wrap(model, state)
        assert (defended(images).argmax(1) == labels).sum() >= (model(images).argmax(1) == labels).sum() - 15
