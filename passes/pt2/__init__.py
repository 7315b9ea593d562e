"""The way between the IR and ``torch.export``."""
