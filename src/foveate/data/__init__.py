"""The `Batch` type, and data loading: `sources/` lists images and `labels/` parses annotations."""
