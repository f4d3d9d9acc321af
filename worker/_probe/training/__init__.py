"""How the script trains with torch. `readers/training.py` puts these parts together.

    hooks      the three places at which torch calls us, on the script's own thread
    steps      the optimizers' steps, and the models in DDP or FSDP
    batches    the DataLoaders' passes
    digests    what a batch holds

Nothing here changes a value, draws a random number, runs a kernel, or keeps an object of the script's alive.
"""
