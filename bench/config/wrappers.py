"""One-line wrappers that error messages suggest for things that are almost a model. docs/models.md has more."""

STATE_DICT = "def model(): net = MyNet(); net.load_state_dict(torch.load({path})); return net"
"""For a file of weights alone."""
FOR_FILES = {
    ".py": "def model(): return MyNet()",
    ".onnx": "def model(): return onnx2torch.convert({path})  # attacks need gradients, which ONNX Runtime lacks",
    ".pt2": "def model(): return torch.export.load({path}).module()  # exported with a dynamic batch size",
    **dict.fromkeys([".pt", ".pth", ".ckpt", ".bin", ".tar"], STATE_DICT),
}
"""By suffix, for a file that doesn't say how to build a model."""

_SUBCLASS = "class Logits(nn.Sequential): forward = lambda self, x: {}  # then return Logits(net)"
FIRST_OUTPUT = _SUBCLASS.format("self[0](x)[0]")
"""For a network that returns several things, of which the first is the logits."""
ONE_OUTPUT = _SUBCLASS.format("F.pad(self[0](x).view(-1, 1), (1, 0))") + ", with net's final sigmoid removed"
"""For a binary classifier with a single output."""
FUNCTION = "class Logits(nn.Module): forward = lambda self, x: function(x)  # then return Logits()"
"""For a plain function from images to logits."""
