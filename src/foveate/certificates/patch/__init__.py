"""A patch certificate that extends PatchCleanser (Xiang et al. 2022)."""
