"""PyTorch architectures, one per module. A recipe gives a `NETWORKS` key or `module:Class`."""

# Import paths rather than classes, so that the names are available without PyTorch.
NETWORKS = {
    "lumen": "polypsight.networks.lumen:LumenNet",
    "dino": "polypsight.networks.dino:DinoSegmenter",
    "resunetpp": "polypsight.networks.resunet:ResUNetPlusPlus",
    "resunet": "polypsight.networks.resunet:ResUNet",
    "unet": "polypsight.networks.unet:UNet",
    "xp-net": "polypsight.networks.xpnet:XPNet",
    "stcn": "polypsight.networks.stcn:STCN",
    "tct-segment": "polypsight.networks.tct:TemporalPraNet",
    "tct-detect": "polypsight.networks.tct:TemporalCascadeRCNN",
    "polyp-pvt": "polypsight.networks.polyp_pvt:PolypPVT",
    "yolo": "polypsight.networks.yolo:YoloP6",
    "nnunet": "polypsight.networks.unet:NNUNet",
    "multiscale": "polypsight.networks.multiscale:MultiScaleAttention",
    "efficient-unet": "polypsight.networks.efficient_unet:EfficientUNet",
    "maskformer": "polypsight.networks.maskformer:MaskFormer",
    "temporal-roi": "polypsight.networks.temporal_roi:TemporalRoiDetector",
}
