"""timm's families, each by its smallest member, with BatchNorm in eval mode."""

from functools import partial

import torch

from tests.families import tasks

SMALL = {"img_size": 64}
MODELS = {
    "test_resnet": {},
    "test_efficientnet": {},
    "test_efficientnet_evos": {},
    "test_nfnet": {},
    "test_byobnet": {},
    "test_convnext": {},
    "test_mambaout": {},
    "test_vit3": SMALL,
    "mobilenetv3_small_050": {},
    "regnety_002": {},
    "ghostnet_050": {},
    "mobilevit_xxs": {},
    "edgenext_xx_small": {},
    "efficientvit_b0": {},
    "pvt_v2_b0": {},
    "coat_lite_tiny": SMALL,
    "xcit_nano_12_p16_224": {**SMALL, "depth": 1},
    "cait_xxs24_224": {**SMALL, "depth": 1},
    "eva02_tiny_patch14_224": {**SMALL, "depth": 1},
    "mixer_s32_224": SMALL,
    "gmlp_ti16_224": SMALL,
    "swin_tiny_patch4_window7_224": {**SMALL, "embed_dim": 24, "depths": (2, 2), "window_size": 4},
    "maxvit_pico_rw_256": {**SMALL, "depths": (1, 1, 1, 1)},
    "hiera_tiny_224": {"img_size": (64, 64), "embed_dim": 16, "stages": (1, 1, 1, 1)},
}


def build(name, options):
    import timm

    model = tasks.without_batch_statistics(timm.create_model(name, num_classes=3, **options).train())
    with torch.no_grad():  # the last scale of a branch often starts at zero
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    return model, tasks.classified(model(tasks.pictures(64)))


FAMILIES = {name: partial(build, name, options) for name, options in MODELS.items()}
