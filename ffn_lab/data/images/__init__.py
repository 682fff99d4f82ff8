"""Folders of image files, IDX files, and augmentation."""
