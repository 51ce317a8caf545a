"""Models for the timed training steps, built on either library."""


def resnet18(lib, classes, small_stem):
    """The usual stem shrinks an image fourfold. The small one, made for 32x32 images, does not."""
    nn = lib.nn

    def layer(taken, made, kernel, stride):
        return [nn.Conv2d(taken, made, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(made)]

    class Block(nn.Module):
        def __init__(self, taken, made):
            super().__init__()
            stride = made // taken
            self.body = nn.Sequential(*layer(taken, made, 3, stride), nn.ReLU(True), *layer(made, made, 3, 1))
            self.shortcut = nn.Sequential(*layer(taken, made, 1, stride)) if stride > 1 else nn.Identity()

        def forward(self, x):
            return (self.body(x) + self.shortcut(x)).relu_()

    stem = (
        [*layer(3, 64, 3, 1), nn.ReLU(True)]
        if small_stem
        else [*layer(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    )
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = map(Block, widths, widths[1:])
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes))


def language_model(lib, vocabulary, width):
    nn = lib.nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.lstm = nn.Embedding(vocabulary, width), nn.LSTM(width, width, 2)
            self.head = nn.Linear(width, vocabulary)

        def forward(self, tokens):
            return self.head(self.lstm(self.embedding(tokens))[0]).flatten(0, 1)

    return Model()
