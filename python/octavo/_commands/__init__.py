"""The commands that need PyTorch. The command line imports one only when it is asked for."""
