# The copy of that release's script is left out, for its size.
