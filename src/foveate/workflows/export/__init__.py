"""`foveate export`: write a model as a file that runs without foveate."""
