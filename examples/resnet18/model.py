from torchvision.models.resnet import BasicBlock, ResNet


class ResNet18(ResNet):
    """timm's ResNet-18 has torchvision's layers and names, so serving it does not need timm."""

    def __init__(self):
        super().__init__(BasicBlock, [2, 2, 2, 2])
