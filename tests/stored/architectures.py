"""The blocks of well-known families, from their own libraries, at a few thousand weights each."""

from functools import partial

import timm.models as timm
import transformers
from timm.layers import GroupNormAct, StdConv2d
from torch import nn
from torchvision import models, ops
from torchvision.models.detection import anchor_utils, fcos, ssdlite
from torchvision.models.googlenet import Inception
from torchvision.models.segmentation import deeplabv3, lraspp
from torchvision.models.video import resnet as video


def stem(channels=8):
    return ops.Conv2dNormActivation(3, channels, stride=2)


def classifier(*blocks, channels=8):
    return nn.Sequential(stem(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


def channels_last(*blocks):
    return nn.Sequential(ops.Permute([0, 2, 3, 1]), *blocks, ops.Permute([0, 3, 1, 2]))


def mobilenet_v3():
    config = partial(models.mobilenetv3.InvertedResidualConfig, 8, 3, 16, 8, stride=1, dilation=1, width_mult=1)
    settings = [config(use_se=True, activation="RE"), config(use_se=True, activation="HS")]
    return nn.Sequential(stem(), *(models.mobilenetv3.InvertedResidual(each, nn.BatchNorm2d) for each in settings))


def efficientnet():
    config = models.efficientnet.MBConvConfig(2, 3, 1, 8, 8, 1)
    return classifier(*(models.efficientnet.MBConv(config, 0.1, nn.BatchNorm2d) for _ in range(2)))


def segmenter():
    backbone = models._utils.IntermediateLayerGetter(mobilenet_v3(), {"0": "low", "2": "high"})
    return lraspp.LRASPP(backbone, 8, 8, 2, inter_channels=8)


def ssd():
    anchors = anchor_utils.DefaultBoxGenerator([[2]])
    head = ssdlite.SSDLiteHead([8], anchors.num_anchors_per_location(), 3, nn.BatchNorm2d)
    return models.detection.ssd.SSD(mobilenet_v3(), anchors, (16, 16), 3, head=head, detections_per_img=4)


def one_stage_detector():
    backbone = nn.Sequential(ops.Conv2dNormActivation(3, 8, stride=4, norm_layer=ops.FrozenBatchNorm2d))
    backbone.out_channels, anchors = 8, anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
    head = fcos.FCOSHead(32, 1, 3, num_convs=0)
    backbone.append(nn.Conv2d(8, 32, 1))
    options = {"anchor_generator": anchors, "head": head, "score_thresh": 0.01, "detections_per_img": 4}
    return fcos.FCOS(backbone, 3, 16, 24, **options)


def factorized_video():
    block = video.BasicBlock(4, 4, video.Conv2Plus1D)
    return nn.Sequential(nn.Unflatten(2, (4, 4)), nn.Conv3d(3, 4, 1), block, nn.AdaptiveAvgPool3d(1), nn.Flatten())


def big_transfer():
    options = {"conv_layer": partial(StdConv2d, eps=1e-8), "norm_layer": partial(GroupNormAct, num_groups=2)}
    return classifier(*(timm.resnetv2.PreActBottleneck(8, 8, 1.0, **options) for _ in range(2)))


def cross_stage():
    options = {"block_fn": timm.cspnet.DarkBlock, "act_layer": nn.SiLU, "norm_layer": nn.BatchNorm2d}
    return classifier(timm.cspnet.CrossStage3(8, 8, 2, 1, 1, block_ratio=0.5, **options))


def hugging_face(name, **config):
    cls = getattr(transformers, name)
    return cls(cls.config_class(num_labels=10, initializer_range=0.2, **config))


TOKENS = {"img_size": 16, "patch_size": 8, "embed_dim": 8, "num_classes": 10}

ON_IMAGES = {
    "resnet": lambda: classifier(nn.MaxPool2d(3, 2, 1), *(models.resnet.BasicBlock(8, 8) for _ in range(2))),
    "resnext": lambda: classifier(models.resnet.Bottleneck(8, 2, groups=2, base_width=128)),
    "mobilenet_v2": lambda: classifier(*(models.mobilenetv2.InvertedResidual(8, 8, 1, 2) for _ in range(2))),
    "mobilenet_v3": lambda: classifier(*mobilenet_v3()[1:]),
    "efficientnet": efficientnet,
    "regnet": lambda: classifier(models.regnet.ResBottleneckBlock(8, 8, 2, nn.BatchNorm2d, nn.ReLU, 4, 1.0, 0.5)),
    "shufflenet": lambda: classifier(*(models.shufflenetv2.InvertedResidual(8, 8, stride) for stride in (2, 1))),
    "squeezenet": lambda: classifier(nn.MaxPool2d(3, 2, ceil_mode=True), models.squeezenet.Fire(8, 4, 4, 4)),
    "densenet": lambda: classifier(models.densenet._DenseBlock(2, 8, 1, 4, 0), models.densenet._Transition(16, 8)),
    "googlenet": lambda: classifier(Inception(8, 2, 4, 2, 4, 2, 2)),
    "convnext": lambda: classifier(models.convnext.CNBlock(8, 0.5, 0.1)),
    "vit": lambda: models.VisionTransformer(16, 8, 1, 2, 8, 16, num_classes=10),
    "swin": lambda: classifier(channels_last(models.swin_transformer.SwinTransformerBlock(8, 2, [3, 3], [1, 1], 1))),
    "lraspp": segmenter,
    "deeplab": lambda: classifier(deeplabv3.ASPP(8, [2], 8)),
    "r2plus1d": factorized_video,
    "deit": lambda: timm.VisionTransformer(**TOKENS, depth=1, num_heads=2),
    "efficientnet_lite": lambda: classifier(
        timm._efficientnet_blocks.InvertedResidual(8, 8, stride=2, pad_type="same", act_layer=nn.ReLU6, exp_ratio=2)
    ),
    "resnest": lambda: classifier(timm.resnest.ResNestBottleneck(8, 2, radix=2, base_width=128)),
    "bit": big_transfer,
    "cs3darknet": cross_stage,
    "mixer": lambda: timm.MlpMixer(**TOKENS, num_blocks=1),
    "xcit": lambda: timm.Xcit(**TOKENS, depth=1, num_heads=2, cls_attn_layers=1, mlp_ratio=1),
    "edgenext": lambda: classifier(timm.edgenext.SplitTransposeBlock(8, 2, 2, 1, ls_init_value=0.5)),
    "pvt": lambda: classifier(timm.pvt_v2.PyramidVisionTransformerStage(8, 8, 1, False, 2, 2, mlp_ratio=1)),
    "hf_resnet": partial(hugging_face, "ResNetForImageClassification", embedding_size=8, hidden_sizes=[16], depths=[2]),
    "hf_vit": partial(
        hugging_face,
        "ViTForImageClassification",
        image_size=16,
        patch_size=8,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    ),
}
ON_LISTS = {"ssdlite": ssd, "fcos": one_stage_detector}
ON_TOKENS = {
    "hf_distilbert": partial(
        hugging_face,
        "DistilBertForSequenceClassification",
        vocab_size=50,
        max_position_embeddings=16,
        dim=8,
        hidden_dim=16,
        n_layers=1,
        n_heads=2,
    )
}
