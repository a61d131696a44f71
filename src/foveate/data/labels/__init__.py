"""Class lists, label files and bounding boxes."""
