"""The op that updates weights and casts them: the update of `update`, and the copies that NumPy gives."""

import numpy as np
import pytest
import torch

from octavo.pytorch._bridge import native
from support import reference_formats
from support.block_casts import BLOCK, SQUARE, array, expected_copy, uneven
from support.checks import BF16, FP16, FP32, assert_same, each, random, raw_spec

pytestmark = pytest.mark.kernels

TENSOR = {"format": "e4m3"}
QUANTIZERS = [TENSOR, TENSOR | {"power_of_two": True}, BLOCK | SQUARE, BLOCK | SQUARE | {"power_of_two": False}]
# The rule, and the dtypes of the parameter, its gradient and its state.
RULES = {
    "bfloat16": ("adam", BF16, BF16, {"first": BF16, "second": BF16}),
    "moments": ("adam", BF16, BF16, {"first": FP32, "second": FP32}),
    "master": ("adam", FP16, FP32, {"master": FP32, "first": BF16, "second": FP32}),
    "remainder": ("adam", BF16, BF16, {"master": BF16, "first": FP32, "second": BF16}),
    "float32": ("adam", FP32, FP32, {"first": FP32, "second": FP32}),
    "muon": ("sgd", BF16, FP16, {}),
    "muon-float32": ("sgd", FP32, FP16, {}),
    "sgd": ("sgd", FP16, FP16, {"master": FP32, "first": FP32}),
}
WEIGHTS = [((256, 128), 640), ((128,), 128), ((640,), 256)]  # the rows of each part, and the columns


def problem(device, name="moments", weights=WEIGHTS):
    rule, dtype, gradient_dtype, state = RULES[name]
    inputs, options = {}, {"rule": rule, "lr": 0.05, "weight_decay": 0.1, "late_decay": True, "follow_param": True}
    for number, shape in enumerate((rows, columns) for parts, columns in weights for rows in parts):
        inputs[f"gradient.{number}"] = random(shape, gradient_dtype, device)
        inputs[f"param.{number}"] = uneven(shape, dtype, device) * (1 + number % 3)
        inputs |= {f"{part}.{number}": random(shape, kind, device).abs() for part, kind in state.items()}
        if state.get("master") is FP32:  # the other rows have been written since
            inputs[f"master.{number}"][::2] = inputs[f"param.{number}"][::2].float() * (1 + 2**-14)
    if rule == "adam":
        inputs["step"], inputs["missed.0"] = torch.tensor([[7], [2]], dtype=torch.int32, device=device)
    elif state:
        options |= {"momentum": 0.9, "nesterov": True}
    return inputs, options


def run(op, inputs, options):
    plan = native.plan(op, native.option_text(raw_spec(op, options)), inputs)
    return dict(zip(plan.output_names, plan.forward(list(inputs.values()))[0], strict=True))


def update_weights(inputs, options, weights=WEIGHTS):
    return run("update_weights", inputs, options | {f"parts.{n}": len(each[0]) for n, each in enumerate(weights)})


def bits(tensors):
    return {name: x.view(torch.uint8).clone() for name, x in tensors.items()}


def parts_of(inputs, weights=WEIGHTS):
    params = iter([x for name, x in inputs.items() if name.startswith("param")])
    return [[next(params) for _ in rows] for rows, _ in weights]


def expected_checksum(weight):
    words = weight.cpu().view(torch.int64).numpy().view(np.uint64).ravel()
    x = words + np.arange(1, len(words) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return (x ^ (x >> np.uint64(31))).sum(keepdims=True).view(np.int64)


def assert_copy(codes, inverses, matrix, quantizer, columnwise, scale):
    expected = expected_copy(matrix, quantizer, columnwise)
    if scale is not None:
        expected.codes = reference_formats.cast(array(matrix.T if columnwise else matrix), scale, "e4m3")
        expected.scale_inv = 1 / np.float32([scale])
    np.testing.assert_array_equal(array(codes), expected.codes)
    scales = expected.block_scales if "square" in quantizer else expected.scale_inv
    np.testing.assert_array_equal(array(inverses).ravel(), scales.ravel())


def assert_copies(outputs, number, parts, quantizer, scale=None):
    weight, scales = torch.cat(parts), "block_scales" if "square" in quantizer else "scale_inv"
    np.testing.assert_array_equal(outputs[f"checksum.{number}"].cpu(), expected_checksum(weight))
    for name in "rowwise", "columnwise":
        codes, inverses = outputs[f"{name}.{number}"], outputs[f"{name}.{number}.{scales}"]
        assert_copy(codes, inverses, weight, quantizer, name == "columnwise", scale)


def check(inputs, options, quantizer, weights=WEIGHTS, extra=None):
    plain = {name: x.clone() for name, x in inputs.items()}
    run("update", plain, options)
    outputs = update_weights(inputs | (extra or {}), options | quantizer, weights)
    assert_same(bits(inputs), bits(plain))
    for number, parts in enumerate(parts_of(inputs, weights)):
        assert_copies(outputs, number, parts, quantizer)
    return outputs


@each("name", RULES)
@each("quantizer", QUANTIZERS)
def test_the_update_is_the_plain_one_and_the_copies_are_those_of_a_cast(device, name, quantizer):
    check(*problem(device, name), quantizer)


@each("quantizer", [TENSOR, BLOCK | SQUARE])
def test_the_parts_of_a_weight_may_take_several_launches(device, quantizer):
    weights = [((128,) * 3, 128)] * 8
    inputs, options = problem(device, weights=weights)
    inputs["gradient.1"] = inputs["gradient.1"].float()
    check(inputs, options, quantizer, weights)


@each("quantizer", [TENSOR, BLOCK | SQUARE])
@each("value", [0.0, 1e-38, torch.inf, torch.nan])
def test_tiles_of_extreme_values(device, quantizer, value):
    inputs, options = problem(device, "muon")
    inputs["param.0"][128:, 256:384] = inputs["param.2"][:] = value
    inputs["gradient.0"][128:, 256:384] = inputs["gradient.2"][:] = 0
    check(inputs, options | {"weight_decay": 0}, quantizer)


@each("last", ["right", 0.0, 1.0, -3.0, torch.inf, torch.nan])
def test_any_last_scale_gives_the_same_copies(device, last):
    inputs, options = problem(device)
    right = update_weights({name: x.clone() for name, x in inputs.items()}, options | TENSOR)
    guesses = [right[f"scale.{n}"] if last == "right" else torch.tensor([last], device=device) for n in range(3)]
    outputs = check(inputs, options, TENSOR, extra={f"last_scale.{n}": x for n, x in enumerate(guesses)})
    assert_same(bits(outputs), bits(right))


def test_a_delayed_scale_is_taken_if_there_is_one_and_its_state_is_only_read(device):
    inputs, options = problem(device)
    scales = 37.5, 0.0, 0.25
    states = {f"scaling.{n}": torch.tensor([[2, scale, 3], [0, 0, 0]], device=device) for n, scale in enumerate(scales)}
    before = bits(states)
    outputs = update_weights(inputs | states, options | TENSOR)
    assert_same(bits(states), before)
    for number, parts in enumerate(parts_of(inputs)):
        assert_copies(outputs, number, parts, TENSOR, scales[number] or None)


@each("scales", ["current", "guessed", "delayed", "block"])
@pytest.mark.parametrize(
    ("name", "stacked", "shape"),
    [
        *[(name, stacked, (3, 256, 384)) for name in ("bfloat16", "remainder", "float32") for stacked in (False, True)],
        ("muon", True, (300, 128, 128)),  # more tiles than the closing pass has thread blocks
    ],
)
def test_experts(device, name, stacked, scales, shape):
    experts, rows, columns = shape
    weights = [((experts * rows,) if stacked else (rows,) * experts, columns)]
    inputs, options = problem(device, name, weights)
    if stacked:
        inputs = {key: x.view(shape) if x.ndim == 2 else x for key, x in inputs.items()}
        inputs["param.0"][1] *= 5
    plain = {key: x.clone() for key, x in inputs.items()}
    run("update", plain, options)
    stack = torch.cat(parts_of(plain, weights)[0]).view(shape)
    given = torch.tensor([448.0]) / stack.abs().amax((1, 2)).float().cpu()
    given[0], given[1] = 0, 37.5
    extra = {"last_scale.0": given.to(device)} if scales == "guessed" else {}
    if scales == "delayed":
        extra["scaling.0"] = torch.ones(2, 3 * experts, device=device)
        extra["scaling.0"][0, 1::3] = given
    quantizer = BLOCK | SQUARE if scales == "block" else TENSOR
    outputs = update_weights(inputs | extra, options | quantizer | {"grouped": True}, weights)
    assert_same(bits(inputs), bits(plain))
    np.testing.assert_array_equal(outputs.pop("checksum.0").cpu(), expected_checksum(stack))
    if scales != "block":
        assert_same(outputs["amax.0"], stack.abs().amax((1, 2)).float())
    for expert, matrix in enumerate(stack):
        for copy in "rowwise", "columnwise":
            codes, inverses = outputs[f"{copy}.0"][expert], outputs[f"{copy}.0.scale_inv"].view(experts, -1)[expert]
            scale = float(given[expert]) if scales == "delayed" else 0
            assert_copy(codes, inverses, matrix, quantizer, copy == "columnwise", scale or None)


@each("quantizer", [TENSOR, BLOCK | SQUARE])
def test_a_skipped_step_changes_nothing_and_gives_no_checksum(device, quantizer):
    inputs, options = problem(device)
    before = bits(inputs)
    outputs = update_weights(inputs | {"found_inf": torch.ones(1, device=device)}, options | quantizer)
    assert_same(bits(inputs), before)
    assert [int(outputs[f"checksum.{number}"]) for number in range(3)] == [0] * 3


@pytest.mark.parametrize(
    ("weights", "change", "message"),
    [
        ([((120,), 128)], {}, "param.0 must have matrices whose sides are positive multiples of 128"),
        ([((128,), 0)], {}, "positive multiples of 128"),
        ([((128,), 128), ((128,), 256)], {"parts.0": 2}, "param.1 must have the dtype and the columns"),
        ([((128,), 128)], {"parts.0": 2}, "input param.1 is required"),
        ([((128, 256), 128)], {"parts.0": 2, "grouped": True}, "param.1 must have the dtype and the shape"),
        ([((128,), 128)], {"format": "e5m2"}, "format must be e4m3"),
        ([((128,), 128)], {"scheme": "block"}, "block with the flag square"),
        ([((128,), 128)], {"rule": "scale"}, "rule must be one of adam, sgd"),
    ],
)
def test_what_the_kernel_does_not_take_is_refused(device, weights, change, message):
    inputs, options = problem(device, weights=weights)
    with pytest.raises(ValueError, match=message):
        run("update_weights", inputs, options | TENSOR | change)


def test_state_with_scales_is_refused(device):
    inputs, options = problem(device)
    inputs |= {"first.2": inputs["first.2"].half(), "first.2.scale_inv": torch.ones(64, device=device)}
    with pytest.raises(ValueError, match=r"the state of param\.2 must be float32 or bfloat16"):
        update_weights(inputs, options | TENSOR)
