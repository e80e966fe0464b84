"""The sideband records of a live run, which say what each process has mapped and when."""
