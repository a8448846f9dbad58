import pytest
import torch
from torchdiffeq import odeint

from bench.data.sources import digits
from bench.machine import devices
from defenses import sodef


@pytest.fixture(scope="module")
def state(model, train):
    """SODEF fitted on the digits, with its last two phases cut short."""
    with pytest.MonkeyPatch.context() as patch, devices.arithmetic(), devices.seeded(0):
        patch.setitem(sodef.MIN_EPOCH_IMAGES, "stability", 1)
        patch.setitem(sodef.MIN_EPOCH_IMAGES, "output", 1)
        return {name: tensor.detach() for name, tensor in sodef.Sodef().fit(model, train).items()}


@pytest.fixture
def flow(state):
    return sodef.Flow(state["flow_weight"], state["flow_bias"])


@pytest.fixture
def reduced(state, train):
    """The training features, as the ODE starts from them."""
    return train.features @ state["reduction"].T


def gradient_of_sum(outputs, inputs):
    (gradient,) = torch.autograd.grad(outputs.sum(), inputs)
    return gradient


def test_the_reduction_is_orthogonal(state):
    torch.testing.assert_close(state["reduction"] @ state["reduction"].T, torch.eye(64), atol=1e-4, rtol=0)


def test_the_jacobians_diagonal_is_autograds(flow, reduced):
    jacobian = torch.autograd.functional.jacobian(lambda point: flow(None, point), reduced[0])
    torch.testing.assert_close(flow.jacobian_diagonal(reduced[:1])[0], jacobian.diagonal())


def test_the_flow_is_stable_at_every_training_image(flow, reduced):
    assert flow.jacobian_diagonal(reduced).max() < 0


def test_the_inline_solver_and_its_gradient_are_torchdiffeqs(flow, reduced):
    starts = reduced[:16].requires_grad_()
    ours = flow.solve_rk4(starts)
    times = torch.tensor([0.0, sodef.END_TIME])
    theirs = odeint(flow, starts, times, method="rk4", options={"step_size": sodef.STEP})[-1]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradient_of_sum(ours, starts), gradient_of_sum(theirs, starts), atol=1e-3, rtol=1e-3)


def test_both_solvers_give_gradients_in_the_same_direction(flow, reduced):
    starts = reduced[:16].requires_grad_()
    by_rk4 = gradient_of_sum(flow.solve_rk4(starts), starts)
    by_dopri5 = gradient_of_sum(flow.solve_dopri5(starts), starts)
    assert torch.cosine_similarity(by_rk4, by_dopri5).min() > 0.99


def test_the_adjoint_method_gives_the_same_logits_and_misleading_gradients(model, state):
    images = digits("test").images()[:32].requires_grad_()
    direct, adjoint = (sodef.Sodef(solver=solver).wrap(model, state)(images) for solver in ("dopri5", "adjoint"))
    assert torch.equal(direct, adjoint)
    gradients = [gradient_of_sum(logits.amax(1), images).flatten(1) for logits in (direct, adjoint)]
    assert torch.cosine_similarity(*gradients).median() < 0.9


@pytest.mark.parametrize("solver", ["rk4", "dopri5"])
def test_sodef_is_almost_as_accurate_as_the_model(model, state, solver):
    images = digits("test").images()
    labels = digits("test").labels
    defended = sodef.Sodef(solver=solver).wrap(model, state)
    assert (defended(images).argmax(1) == labels).sum() >= (model(images).argmax(1) == labels).sum() - 15
