"""timm's networks with random weights."""

import safetensors.numpy

from tests.helpers.support import reference


def random_timm(name, path, calibrated=False):
    """A model, whose weights are also written to `path`.

    A `calibrated` one is in evaluation mode, with statistics near those of its own activations.
    That keeps the picture visible at the end of a deep network.
    """
    torch = reference("torch")
    torch.manual_seed(0)
    model = reference("timm").create_model(name)
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    for layer in norms:
        for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
            values.data.uniform_(0.3, 0.6)
    if calibrated:
        for layer in norms:
            layer.momentum = 1.0
        with torch.no_grad():
            model(torch.randn(2, 3, 64, 96))
        for layer in norms:
            layer.running_var.mul_(1 + torch.rand_like(layer.running_var))
        model.eval()
    safetensors.numpy.save_file({k: v.numpy() for k, v in model.state_dict().items()}, path)
    return model


def stage_outputs(model, planes):
    """The maps of strides 4 to 32."""
    if hasattr(model, "forward_intermediates"):
        return model.forward_intermediates(planes, intermediates_only=True)[-4:]
    maps = [model.stem(planes)]
    for stage in model.stages:
        maps.append(stage(maps[-1]))
    return maps[-4:]
