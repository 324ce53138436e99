"""What the scripts need that is not RLHF. You can understand and change an algorithm without reading this.

It has four parts. Each imports only those before it, and never a script. A part's `__init__.py` lists its modules.

    models          loading a model, and running it on one device or many
    data            from a user's file to token ids
    scoring         calling rewards and environments, and checking answers
    runs            setting a run up; its folder, logs and checkpoints

These modules stand before all four:

    console         errors and printing
    rollouts        examples, the rollout's table, masks and padding
    protocols       what the package reads from a script's `Config` and `Run`
    settings        presets, checks and flags
    safe_writing    writing to a folder without losing what it holds
    bundle          a script and its support as one file
"""
