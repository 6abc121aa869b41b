"""Tests of the six pose backbones, the five ablations and the mean-pose baseline."""

import math

import pytest
import torch

import harness
from harness.plugins.loader import load_plugin

# The parameter count with 2 inputs and 3 outputs per joint, that with 3 and 6, and the window size.
OFFICIAL_SIZES = {
    "videopose3d": (16_952_371, 17_056_870, 243),
    "poseformer": (9_573_455, 9_601_282, 27),
    "poseformer-v2": (14_355_739, 14_420_558, 27),
    "attention3d": (14_520_363, 14_642_610, 243),
    "gast-net": (6_915_984, 6_919_442, 27),
    "semgcn": (434_733, 435_760, 1),
}
ABLATION_D_METHODS = [f"{name}-d" for name in OFFICIAL_SIZES]


def create_small_method(name, **options):
    return harness.create(name, **load_plugin("method", name).cls.small | options)


def create_constant_method(ablation, output, logit):
    """Return a method whose backbone predicts `output` for every joint, with a constant `logit`."""
    method = create_small_method(f"videopose3d-{ablation}", bce=2.0)
    method.head.weight.data.zero_()
    method.head.bias.data = (torch.tensor(output) - method.centre).flatten()
    if method.classifier:
        method.classifier.head.weight.data.zero_()
        method.classifier.head.bias.data.fill_(logit)
    return method


def sample_batch(method, batch_size=4, frame_count=1):
    inputs = torch.randn(batch_size, frame_count + 2 * method.context, 17, 2)
    return inputs, torch.randn(batch_size, frame_count, 17, 3)


def count_backbone_parameters(method):
    parameters = method.named_parameters()
    return sum(parameter.numel() for key, parameter in parameters if "classifier" not in key)


def find_trained_modules(method):
    """Run a backward pass, and return the names of the child modules that received gradients."""
    method.zero_grad()
    method.loss(*sample_batch(method)).backward()
    parameters = method.named_parameters()
    return {key.split(".")[0] for key, parameter in parameters if parameter.grad is not None}


@pytest.mark.parametrize("name", OFFICIAL_SIZES)
def test_default_backbone_has_official_parameter_count(name):
    with torch.device("meta"):
        ablation_a = harness.create(name, ablation="A")
        ablation_d = harness.create(f"{name}-d")
    assert (
        count_backbone_parameters(ablation_a),
        count_backbone_parameters(ablation_d),
        2 * ablation_a.context + 1,
    ) == OFFICIAL_SIZES[name]


@pytest.mark.parametrize("name", OFFICIAL_SIZES)
@torch.no_grad()
def test_clip_prediction_matches_sliding_windows_and_uses_all_frames(name):
    method = harness.create(f"{name}-c", width=8, classifier=8)
    method(sample_batch(method)[0])  # Updates the running statistics of batch normalization.
    method.eval()
    inputs, _ = sample_batch(method, batch_size=2, frame_count=300 if name == "semgcn" else 40)
    _, _, window_size = OFFICIAL_SIZES[name]
    windows = inputs.unfold(1, window_size, 1).movedim(-1, 2).flatten(0, 1)
    expected = method(windows).angles.view(2, -1, 17, 3)
    torch.testing.assert_close(method(inputs).angles, expected, atol=1e-4, rtol=1e-4)
    # Check the gradient, because layer normalization can hide the effect of a distant frame.
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(method(windows.requires_grad_()).angles.sum(), windows)
    assert gradient.abs().sum((0, 2, 3)).min() > 0


@pytest.mark.parametrize("name", [*ABLATION_D_METHODS, "videopose3d", "mean-pose"])
def test_method_passes_all_checks(run_cli, name):
    result = run_cli("check", name)
    assert result.status == 0, result.out
    assert result.out.count("ok  ") == (30 if name == "videopose3d" else 6)


@pytest.mark.parametrize("name", [*ABLATION_D_METHODS, "semgcn-b", "semgcn-e"])
def test_training_step_runs_on_meta_device(name):
    """A CPU tensor or a host-device synchronization would raise an error there."""
    method = create_small_method(name).to("meta")
    inputs, targets = (tensor.to("meta") for tensor in sample_batch(method))
    method.loss(inputs, targets).backward()
    assert method(inputs).angles.is_meta
    gradients = [parameter.grad for parameter in method.parameters()]
    assert all(gradient.is_meta for gradient in gradients if gradient is not None)


@pytest.mark.parametrize(
    ("name", "options", "expected_message"),
    [
        ("poseformer-d", {"heads": 3}, "heads must be a divisor of width=4, got heads=3"),
        ("poseformer-v2-d", {"frames": 2}, "frames must be odd, got 2"),
        ("poseformer-v2-d", {"frames": 11}, "at most .* = 9, got frames=11 and coefficients=3"),
        ("poseformer-v2-d", {"coefficients": 10}, "= 9, got frames=3 and coefficients=10"),
    ],
)
def test_inconsistent_options_raise_input_error(name, options, expected_message):
    with pytest.raises(harness.InputError, match=expected_message):
        create_small_method(name, **options)


def test_ablation_losses_match_closed_forms():
    predicted = math.radians(170)
    true = math.radians(-179)
    target = torch.tensor([0, true, 0]).expand(4, 1, 17, 3)
    sin = math.sin(predicted)
    cos = math.cos(predicted)
    bce = math.log(1 + math.e)
    sin_cos_error = abs(sin - math.sin(true)) + abs(cos - math.cos(true))
    for ablation, output, expected in [
        ("a", [0, predicted, 0], math.radians(349)),
        ("b", [0, predicted, 0], math.radians(349)),
        ("c", [0, predicted, 0], math.radians(349) + 2 * bce),
        ("d", [0, sin, 0, 1, cos, 1], sin_cos_error + 2 * bce),
        ("e", [3 * cos, 0, 0, 2, -3 * sin, 0], math.radians(11)),
    ]:
        method = create_constant_method(ablation, output, logit=1.0)
        inputs, _ = sample_batch(method)
        assert method.loss(inputs, target).item() == pytest.approx(expected, rel=1e-4), ablation
        assert method(inputs).angles[0, 0, 0].tolist() == pytest.approx([0, predicted, 0], abs=1e-5)


def test_ablation_b_trains_classifier_in_separate_stage():
    method = create_small_method("videopose3d-b")
    assert find_trained_modules(method) == {"stem", "blocks", "head"}
    method.stage = 0
    assert find_trained_modules(method) == {"classifier"}


def test_ablation_c_trains_classifier_through_backbone():
    method = create_small_method("videopose3d-c", bce=0.0)
    assert "classifier" in find_trained_modules(method)
    assert method.classifier.stem.weight.grad.any()


@pytest.mark.parametrize(("ablation", "expected"), [("b", 1), ("c", 1 / (1 + math.exp(-0.5)))])
def test_backbone_receives_binary_orientation_in_b_and_probability_in_c(ablation, expected):
    method = create_constant_method(ablation, [0.0, 0, 0], logit=0.5)
    stem_inputs = []
    method.stem.register_forward_pre_hook(lambda _, args: stem_inputs.append(args[0]))
    method(sample_batch(method)[0])
    assert stem_inputs[0][..., 2::3].unique().tolist() == pytest.approx([expected])


def test_mean_pose_averages_rotations_across_wraparound():
    targets = torch.zeros(2, 17, 3)
    targets[:, 0, 1] = torch.tensor([170.0, -150]).deg2rad()
    method = harness.create("mean-pose")
    method.prepare(targets)
    heading = method(torch.zeros(1, 2, 17, 2)).angles[0, 1, 0, 1]
    assert heading.rad2deg().item() == pytest.approx(-170)
