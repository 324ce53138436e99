"""What the commands in tools/ share. The trainers import none of it.

    runs        reading a run folder of any script and release
    settings    a run's settings beside their defaults, and in words
    summary     what the viewer says at the top of its page
    curves      the viewer's plots, and how to read each
    rollouts    choosing the rows of samples.jsonl that fit in a page
    held_out    setting held-out responses side by side
    sampling    loading a model, and sampling from it as its run did
    command     checking --output, and ending a command with one line
    page        filling a template of pages/, and writing it as one file

pages/uplot holds uPlot 1.6.32, the chart library, as it was released and with its licence.
"""

import sys
from pathlib import Path

# `python tools/view.py` puts only tools/ on the path. The commands need the clone's scripts too, installed or not.
CLONE = Path(__file__).resolve().parents[2]
IN_CLONE = (CLONE / "tools/rlhf_tools").is_dir()
if IN_CLONE and str(CLONE) not in sys.path:
    sys.path.insert(0, str(CLONE))
