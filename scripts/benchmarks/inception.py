"""timm's Inception-v4 with random weights and batch-norm statistics, and ours from its state dict."""

import timm
import torch

import numbadcn as nd


def both_models() -> tuple[torch.nn.Module, nd.models.InceptionV4]:
    torch.manual_seed(0)
    peer = timm.create_model("inception_v4").eval().requires_grad_(False)
    for module in peer.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, torch.nn.BatchNorm2d):
            module.weight.uniform_(0.75, 1.25), module.running_var.uniform_(0.75, 1.25)
            module.bias.normal_(0, 0.1), module.running_mean.normal_(0, 0.1)
    return peer, nd.models.InceptionV4(peer.state_dict())
