"""Repeats a test's launch, and compares all of its memory with what the CPU left."""

import kit
import torch

# Of the largest finite element, as sums may come in any order. Other types must match exactly.
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def is_close(actual, expected, tolerance):
    actual, expected = actual.double(), expected.double()
    largest = expected.nan_to_num(0, 0, 0).abs().max()
    return torch.isclose(actual, expected, rtol=0, atol=tolerance * float(largest), equal_nan=True)


def find_fault(test, kernel, folder, device):
    """What is wrong, or None."""
    before, after = ([(folder / name).read_bytes() for name in test[when]] for when in ("before", "after"))
    buffers, expected, views = kit.upload(before, device), kit.upload(after, "cpu"), []

    def make_tensor(view):
        views.append(view)
        return kit.view_of(buffers, view)

    kit.replay(test, kernel, make_tensor)()
    actual = [buffer.cpu() for buffer in buffers]
    for view in views:
        view = view | {
            "shape": [size if step else 1 for size, step in zip(view["shape"], view["strides"], strict=True)]
        }
        ours, theirs = kit.view_of(actual, view), kit.view_of(expected, view)
        agrees = is_close(ours, theirs, TOLERANCES.get(view["dtype"], 0))
        if not agrees.all():
            at = tuple((~agrees).nonzero()[0].tolist())
            return (
                f"{int((~agrees).sum())} of {agrees.numel()} {view['dtype']} elements differ; "
                f"at {at}, {ours[at].item()} should be {theirs[at].item()}"
            )
        if ours.is_floating_point():
            ours.copy_(theirs)
    if not all(map(torch.equal, actual, expected)):
        return "bytes differ outside the floating-point tensors"
    return None
