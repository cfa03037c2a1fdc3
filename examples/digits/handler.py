from torchvision import transforms

from ts.torch_handler.image_classifier import ImageClassifier


class DigitClassifier(ImageClassifier):
    """Expects a bright digit on black, as in MNIST."""

    image_processing = transforms.Compose(
        [transforms.Grayscale(), transforms.Resize((28, 28)), transforms.ToTensor()]
    )

    def postprocess(self, data):
        return data.argmax(dim=1).tolist()
