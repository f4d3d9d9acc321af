"""The launcher puts this folder on its children's PYTHONPATH, so that Python loads `sitecustomize`."""
