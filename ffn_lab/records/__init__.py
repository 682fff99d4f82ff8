"""The typed records of runs, studies and commands, and the files that hold them."""
