"""`warptune run` puts this folder first on `PYTHONPATH`, so it holds nothing but `sitecustomize`."""
