"""One-line cures for things that are almost a model. docs/extending.md has them at length."""

STATE_DICT = "def model(): net = MyNet(); net.load_state_dict(torch.load({path})); return net"
FOR_FILES = {
    ".py": "def model(): return MyNet()",
    ".onnx": "def model(): return onnx2torch.convert({path})  # attacks need gradients, which ONNX Runtime lacks",
    ".pt2": "def model(): return torch.export.load({path}).module()  # exported with a dynamic batch size",
    **dict.fromkeys([".pt", ".pth", ".ckpt", ".bin", ".tar"], STATE_DICT),
}
_SUBCLASS = "class Logits(nn.Sequential): forward = lambda self, x: {}  # then return Logits(net)"
FIRST_OUTPUT = _SUBCLASS.format("self[0](x)[0]")
ONE_OUTPUT = _SUBCLASS.format("F.pad(self[0](x).view(-1, 1), (1, 0))") + ", with net's final sigmoid removed"
FUNCTION = "class Logits(nn.Module): forward = lambda self, x: function(x)  # then return Logits()"
