"""Unchanged torchvision programs, under torch's loader and under stoker's."""
