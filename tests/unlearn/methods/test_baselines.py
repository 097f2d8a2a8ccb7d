"""Each method against its published formula."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from blobs import TEST_X, TEST_Y, X, Y, create_dataset, get_network
from lightning.pytorch.callbacks import LambdaCallback
from method_helpers import (
    DATA,
    FORGET_MASK,
    compute_gradient,
    compute_update,
    create_job,
    flatten_state,
)
from torch import nn

import otk
from otk.unlearn import methods
from otk.unlearn.methods.base import compute_kl_divergence
from otk.unlearn.methods.pour import compute_projection


def test_retrain_is_independent_of_trained_weights_and_forget_set(checkpoint):
    original = otk.Classifier(otk.NetworkSpec(weights=checkpoint))
    x, y = torch.randn(30, 3, 8, 8), torch.arange(30) % 3
    first = methods.Retrain()(original, torch.utils.data.TensorDataset(x, y), [1])
    for parameter in original.parameters():
        parameter.data.normal_()
    second = methods.Retrain()(original, torch.utils.data.TensorDataset(x + (y == 1).view(-1, 1, 1, 1), y), [1])
    assert flatten_state(first.model).equal(flatten_state(second.model))


def test_retrain_for_a_budget_reads_that_many_samples(checkpoint):
    original, batch_sizes = otk.Classifier(otk.NetworkSpec(weights=checkpoint)), []
    callback = LambdaCallback(on_train_batch_start=lambda _, __, batch, ___: batch_sizes.append(len(batch[1])))
    data = torch.utils.data.TensorDataset(torch.randn(96, 3, 8, 8), torch.arange(96) % 3)
    methods.Retrain(epochs=1.5)(original, data, [1], trainer={"callbacks": [callback]})
    assert sum(batch_sizes) == 96


def create_convolutional_network():
    return nn.Sequential(nn.Unflatten(1, (1, 3, 4)), nn.Conv2d(1, 10, 2), nn.Flatten(), nn.Linear(60, 4))


def test_ct_transposes_kernels_and_then_descends():
    net = create_convolutional_network()
    transposed = methods.CT(epochs=0)(net, DATA, [2]).model
    assert transposed[1].weight.equal(net[1].weight.permute(0, 1, 3, 2)) and transposed[3].weight.equal(net[3].weight)
    gradient = compute_gradient(F.cross_entropy(transposed(X[~FORGET_MASK]), Y[~FORGET_MASK]), transposed)
    steps = [compute_update(methods.CT(epochs, lr=1, weight_decay=0, batch_size=999), net) for epochs in (0, 1)]
    assert torch.allclose(steps[1] - steps[0], -gradient, atol=1e-5)
    with pytest.raises(otk.OTKError, match="has none"):
        methods.CT()(get_network(), DATA, [2])


def test_msg_redraws_smallest_gradient_differences_and_damps_the_others():
    net, is_forgotten = create_convolutional_network(), Y >= 2  # equal sizes, so that all retained samples count

    def run_msg(epochs):
        return methods.MSG(epochs=epochs, lr=1, weight_decay=0, batch_size=999)(net, DATA, [2, 3]).model

    def compute_kernel_gradient(model, mask):
        return torch.autograd.grad(F.cross_entropy(model(X[mask]), Y[mask]), model[1].weight)[0]

    sizes = (compute_kernel_gradient(net, ~is_forgotten) - compute_kernel_gradient(net, is_forgotten)).abs()
    redrawn, mask = run_msg(0), sizes <= sizes.flatten().kthvalue(12).values
    assert (redrawn[1].weight != net[1].weight).equal(mask)
    expected = -compute_kernel_gradient(redrawn, ~is_forgotten) * torch.where(mask, 1, 0.1)
    assert torch.allclose(run_msg(1)[1].weight - redrawn[1].weight, expected, atol=1e-5)


def test_finetune_with_zero_epochs_returns_original():
    assert flatten_state(methods.Finetune(epochs=0)(get_network(), DATA, [2]).model).equal(flatten_state(get_network()))


def test_neggrad_plus_interpolates_descent_and_ascent():
    net = nn.Linear(12, 4)
    retain, forget = (
        compute_gradient(F.cross_entropy(net(X[mask]), Y[mask]), net) for mask in (~FORGET_MASK, FORGET_MASK)
    )
    for beta in (0, 0.3, 1):
        step = compute_update(methods.NegGradPlus(beta, epochs=1, lr=1, batch_size=999), net)
        assert torch.allclose(step, (1 - beta) * forget - beta * retain, atol=1e-5)
    assert torch.allclose(compute_update(methods.NegGrad(epochs=1, lr=1), net), forget, atol=1e-5)


def test_fisher_information_matches_closed_form_for_head_bias():
    net = nn.Linear(12, 4)
    p = net(X[~FORGET_MASK]).softmax(1)
    assert torch.allclose(methods.Fisher().compute_information(create_job(net))[-1], (p * (1 - p)).mean(0), atol=1e-5)
    assert flatten_state(methods.Fisher(alpha=0, samples=3)(get_network(), DATA, samples=[0, 1]).model).equal(
        flatten_state(get_network())
    )


def test_ssd_matches_formula_and_only_shrinks_weights():
    net = copy.deepcopy(get_network())

    def compute_importance(order):
        return torch.stack(
            [compute_gradient(F.cross_entropy(net(X[b]), Y[b]), net).square() for b in order.split(64)]
        ).mean(0)

    forget, baseline = compute_importance(FORGET_MASK.nonzero().flatten()), compute_importance(Y.argsort(stable=True))
    weights, edited = nn.utils.parameters_to_vector(net.parameters()), methods.SSD(alpha=2)(net, DATA, [2]).model
    actual = nn.utils.parameters_to_vector(edited.parameters())
    assert torch.allclose(actual, torch.where(forget > 2 * baseline, weights * baseline / forget, weights), atol=1e-6)
    assert (actual.abs() <= weights.abs()).all() and (actual * weights >= 0).all() and not actual.equal(weights)
    assert all(a.equal(b) for a, b in zip(edited.buffers(), net.buffers(), strict=True))


def test_lfssd_importance_matches_closed_form_for_head_bias():
    actual = methods.LFSSD(batch_size=999).compute_importance(create_job(), FORGET_MASK.nonzero().flatten())[-1]
    assert torch.allclose(actual, (2 * get_network()(X[FORGET_MASK]).mean(0)).abs(), atol=1e-4)


def test_lipschitz_loss_of_linear_map_equals_slope_times_batch_size():
    net = nn.Linear(12, 12, bias=False)
    net.weight.data = -3 * torch.eye(12)
    assert methods.Lipschitz().compute_loss(create_job(net), X[:10]).item() == pytest.approx(30)


def test_amnesiac_relabels_only_forget_set():
    job = create_job(classes=[2, 3], samples=[0])
    labels = methods.Amnesiac().relabel_samples(job)
    assert labels[job.retain_indices].equal(Y[job.retain_indices]) and labels[0] == 1
    assert set(labels[job.forget_indices].tolist()) == {0, 1} and job.labels.equal(Y)


def test_bad_teacher_initial_loss_is_zero_only_on_retain_set():
    epoch = methods.BadTeacher().create_epoch(create_job())
    inputs, targets = X[epoch.indices], epoch.targets
    assert len(inputs) == 120 + 108
    assert epoch.loss(inputs[120:], targets[120:]) < 1e-6 < 0.1 < epoch.loss(inputs[:120], targets[:120])


def test_unsir_noise_reduces_loss_without_changing_network():
    method, job = methods.UNSIR(noise_used=256), create_job()
    assert (
        method.compute_noise_loss(job, method.optimize_noise(job, 2), 2)
        < method.compute_noise_loss(job, torch.randn(256, 12), 2) - 1
    )
    assert flatten_state(job.net).equal(flatten_state(get_network()))


def test_scrub_schedule_and_kl_divergence():
    epochs = methods.SCRUB(milestones=(2,), lr=1).create_epochs(create_job())
    assert [(len(epoch), epoch.lr) for epoch in epochs] == [(120, 1), (360, 1), (120, 1), (360, 1), (360, 0.1)]
    teacher, student = torch.tensor([[4 * torch.tensor(3.0).log(), 0]]), torch.zeros(1, 2)
    assert compute_kl_divergence(teacher, teacher, 4) == 0
    assert compute_kl_divergence(teacher, student, 4).item() == pytest.approx(
        0.75 * 0.405465 - 0.25 * 0.693147, abs=1e-5
    )


def test_boundary_shrink_perturbs_pixels_by_epsilon():
    pixels = torch.randint(256, (20, 12)) / 255
    method, inputs = methods.BoundaryShrink(0.1, mean=(0.5,), std=(0.25,)), (pixels - 0.5) / 0.25
    max_change = (method.perturb_batch(create_job(), inputs, Y[:20]) - inputs).abs().max() * 0.25
    assert 0.09 < max_change <= 0.1 + 1 / 510 + 1e-6
    assert torch.allclose(replace(method, epsilon=0).perturb_batch(create_job(), inputs, Y[:20]), inputs, atol=1e-6)


def test_pour_p_projects_features_and_makes_logit_constant():
    result, head = methods.POURP()(get_network(), DATA, [2]), get_network()[-1]
    p = result.projection
    assert torch.allclose(p, p.T) and torch.allclose(p @ p, p, atol=1e-6) and p.trace().item() == pytest.approx(23)
    assert torch.allclose(result.model(X)[:, 2], head.bias[2], atol=1e-4)
    assert torch.allclose(result.model(X), result.edited(X), atol=1e-4)
    features = otk.extract(result.model, DATA, create_dataset(TEST_X, TEST_Y)).features[: len(X)]
    assert torch.allclose(features, get_network()[:-1](X) @ p, atol=1e-5)


def test_pour_d_targets_erased_direction_and_freezes_head_and_buffers():
    epoch, row = methods.POURD().create_epoch(create_job()), get_network()[-1].weight[2]
    expected = (get_network()[:-1](X[FORGET_MASK]) @ row).square().mean() / row.square().sum()
    assert epoch.loss(X[FORGET_MASK], epoch.targets).item() == pytest.approx(expected.item(), rel=1e-4)
    edited = methods.POURD()(get_network(), DATA, [2]).model
    assert flatten_state(edited[-1]).equal(flatten_state(get_network()[-1])) and edited[1].running_mean.equal(
        get_network()[1].running_mean
    )
    assert (compute_projection(create_job(classes=[1, 2])) @ get_network()[-1].weight[1:3].T).abs().max() < 1e-5


def test_salun_updates_exact_fraction_of_weights():
    method = methods.SalUn(share=0.3, epochs=2, weight_decay=0.1)
    mask = torch.cat([part.flatten() for part in method.compute_masks(create_job())])
    assert mask.sum() == int(0.3 * len(mask)) and (compute_update(method, get_network()) != 0).equal(mask)
