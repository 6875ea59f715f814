"""Errors that a file's verification must notice."""

from fxquant.export import lowering


def spoil(monkeypatch, name, change):
    """Make the file's layer of this name differ from the student's."""
    build = lowering.IntegerLayer.__init__

    def spoiled(self, *args):
        build(self, *args)
        if self.name == name:
            change(self)

    monkeypatch.setattr(lowering.IntegerLayer, "__init__", spoiled)


def two_percent_louder(layer):
    layer.weight_scale = layer.weight_scale * 1.02
